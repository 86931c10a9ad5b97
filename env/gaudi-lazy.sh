# Gaudi in lazy mode, with collectives that HPU graphs can capture. Usage: . env/gaudi-lazy.sh
export PT_HPU_LAZY_MODE=1
export PT_HPU_ENABLE_LAZY_COLLECTIVES=true
[ -n "${HPU_TP_PLAN:-}" ] || export HPU_TP_MODE="${HPU_TP_MODE:-safe}" # The vLLM plugin needs a mode or a plan.
