"""From a file or a frame to columns of cells. The modules that import pandas are loaded on first use."""
