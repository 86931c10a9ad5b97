: 2>/dev/null || :; [ ! -f "${BASH_SOURCE:-}" ] || { eval "$(awk 'rest { sub(/\r$/, ""); print } /BASH_SOURCE/ { rest = 1 }' <"$BASH_SOURCE")"; return; } #
# Keep that line first: it absorbs a byte-order mark, and has bash read the rest without carriage returns.
# In other shells, the # that ends each line absorbs them.
#
# MiniMax-M2, on top of any other preset. Usage: . env/minimax-m2.sh
[ -n "${HPU_TP_PLAN:-}" ] || export HPU_TP_MODE="${HPU_TP_MODE:-safe}" #
export HPU_TP_QK_NORM=adaptive # No collective in the q/k norm while decoding, for whole q/k weights on every rank.
