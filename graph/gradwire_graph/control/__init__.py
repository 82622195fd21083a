"""The ops that hold subgraphs and outlast differentiation: loops, branches, checkpoints and custom derivatives."""
