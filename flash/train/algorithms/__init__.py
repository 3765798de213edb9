"""An algorithm only turns a step's rows into weighted Samples. flash/spec/algorithms.py registers each."""
