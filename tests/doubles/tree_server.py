"""SGLang's server, on graphs if a test asks, with decoys around each chain that its policy proposes.

The right drafts are then not a tree's leading columns. The policy sees only its own chains.
"""

import os
import random
import runpy

from msgspec.structs import replace

from spectre.policy.values import Draft

_random = random.Random(0)


def with_decoys(chain, nodes):
    """They repeat the chain's tokens, so a row that saw one, or counted it for a penalty, would show."""
    paths = [tuple(chain[: depth + 1]) for depth in range(len(chain))]
    for _ in range(2 * nodes):
        stem = _random.choice([(), *paths])
        if len(stem) < len(chain) and len(paths) < nodes:
            path = (
                *stem,
                _random.choice([chain[len(stem)], _random.choice(chain), _random.randrange(32, 99)]),
            )
            paths += [path] * (path not in paths)
    paths.sort(key=lambda path: (len(path), path == tuple(chain[: len(path)])))
    columns = {path: column for column, path in enumerate([(), *paths])}
    return [path[-1] for path in paths], bytes(columns[path[:-1]] for path in paths)


def plant():
    from spectre.target.coordinator import Coordinator

    propose, advance, originals = Coordinator.propose, Coordinator.advance, {}

    def propose_trees(coordinator, *args, trees, **options):
        chains = propose(coordinator, *args, **options)
        widths = [width for width in trees if width >= chains.width > 1]
        if not widths or _random.random() < 0.15:
            return chains
        width = _random.choice(widths)
        drafts = list(chains.drafts)
        for index, draft in enumerate(drafts):
            if draft.tokens and _random.random() < 0.9:
                tokens, parents = with_decoys(draft.tokens, width - 1)
                drafts[index] = Draft(tokens, draft.source, parents=parents)
        proposal = replace(chains, drafts=drafts, width=width, is_tree=True)
        originals[id(proposal)] = chains, proposal
        return proposal

    def advance_by_chains(coordinator, proposal, *args):
        return advance(coordinator, originals.pop(id(proposal), [proposal])[0], *args)

    Coordinator.propose, Coordinator.advance = propose_trees, advance_by_chains


if __name__ == "__main__":
    server = "tests.graphs.server" if "GRAPH_CONTROLS" in os.environ else "rigs.forking_server"
    runpy.run_module(server)  # It names its platform, which must come before SGLang is imported.
    plant()
    runpy.run_module(server, run_name="__main__")
