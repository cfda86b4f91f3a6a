"""The app for several tokenizer workers. They load no plugin, so no hook can add the route."""

from spectre.plugin.control.route import add_route

app = add_route()
