#!/usr/bin/env python
"""Compare the models of several finished runs over their datasets.

The runs must have the same study and protocol. The test scores and robustness of their contenders form a table of
models by datasets. If datasets share tiles, only one of them enters the tests. The verdict uses Friedman's permutation
test on the metric on which the models were chosen, and the tests of the CRC-BayTune paper are reported too.
"""

from histotune.cli.aggregate import main

if __name__ == "__main__":
    main(__doc__)
