"""The switches for inference, which tell Intel's graph compiler what is constant."""


def tune_compiler(*args: object, **options: object) -> None:
    """Stands for the switches that only Intel's graph compiler reads. They change no value and no launch."""


hpu_set_env = hpu_set_inference_env = hpu_inference_set_env = hpu_reset_env = hpu_teardown_inference_env = tune_compiler
hpu_initialize = hpu_inference_initialize = _mark_params_as_const = _check_params_as_const = tune_compiler
