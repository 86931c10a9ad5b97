"""The q/k norm strategies and a tensor-parallel MiniMax-M2."""
