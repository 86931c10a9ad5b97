"""One file for each saving, with its proof. A speed-up that cannot prove itself steps aside."""
