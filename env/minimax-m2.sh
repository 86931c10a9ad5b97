# MiniMax-M2, on top of any other preset. Usage: . env/minimax-m2.sh
[ -n "${HPU_TP_PLAN:-}" ] || export HPU_TP_MODE="${HPU_TP_MODE:-safe}"
export HPU_TP_QK_NORM=adaptive # No collective in the q/k norm while decoding, for more memory on every rank.
