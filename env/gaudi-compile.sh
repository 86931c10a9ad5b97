: 2>/dev/null || :; [ ! -f "${BASH_SOURCE:-}" ] || { eval "$(awk 'rest { sub(/\r$/, ""); print } /BASH_SOURCE/ { rest = 1 }' <"$BASH_SOURCE")"; return; } #
# Keep that line first: it absorbs a byte-order mark, and has bash read the rest without carriage returns.
# In other shells, the # that ends each line absorbs them.
#
# Gaudi in eager mode, for torch.compile. Usage: . env/gaudi-compile.sh
export PT_HPU_LAZY_MODE=0 #
export PT_HPU_ENABLE_LAZY_COLLECTIVES=false #
[ -n "${HPU_TP_PLAN:-}" ] || export HPU_TP_MODE="${HPU_TP_MODE:-safe}" # The vLLM plugin needs a mode or a plan.
