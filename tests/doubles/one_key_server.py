"""SGLang's server, as a target that gives every sampled request the same key."""

import secrets

from rigs import forking_server

KEY = 2**53 - 1

if __name__ == "__main__":
    # Importing our own module would import SGLang before the CPU platform has set its environment.
    secrets.randbelow = lambda bound: KEY - 1
    forking_server.run()
