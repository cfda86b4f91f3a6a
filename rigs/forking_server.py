"""SGLang's server with its workers forked. Spawned, each would import it all again: two thirds of a start."""

import multiprocessing
import runpy


def run():
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    run()
