"""SGLang's server, as a target that gives every sampled request the same key, and verifies trees."""

import secrets

from rigs import forking_server
from tests.doubles.tree_server import plant

KEY = 2**53 - 1

if __name__ == "__main__":
    # Importing our own module would import SGLang before the CPU platform has set its environment.
    secrets.randbelow = lambda bound: KEY - 1
    plant()
    forking_server.run()
