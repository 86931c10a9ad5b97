: 2>/dev/null || : # This line absorbs a byte-order mark, and the # that ends each line absorbs a carriage return.
# MiniMax-M2, on top of any other preset. Usage: . env/minimax-m2.sh
[ -n "${HPU_TP_PLAN:-}" ] || export HPU_TP_MODE="${HPU_TP_MODE:-safe}" #
export HPU_TP_QK_NORM=adaptive # No collective in the q/k norm while decoding, for whole q/k weights on every rank.
