"""Random numbers."""

from hpu_tp.emulator.rng import get_rng_state, initial_seed, manual_seed, set_rng_state
from hpu_tp.emulator.rng import manual_seed as manual_seed_all
from hpu_tp.emulator.unsupported import missing_attributes

__getattr__ = missing_attributes(__name__)
