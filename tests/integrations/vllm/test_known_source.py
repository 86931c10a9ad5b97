"""Code that hpu_tp has not read is left alone."""

from hpu_tp.integrations.vllm.known_source import fingerprint
from tools.runner.checkpoints import TinyModel


def test_only_comments_and_blank_lines_may_differ():
    source = "if changed:\n    copy()\nsample()\n"
    assert fingerprint("if changed:\r\n    # Why.\r\n\r\n    copy()\r\nsample()") == fingerprint(source)
    assert fingerprint(source.replace("sample", "    sample")) != fingerprint(source)


def as_a_later_release():
    from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner as Runner

    sampling, buffers = Runner._prepare_sampling, Runner.get_habana_paged_attn_buffers
    Runner._prepare_sampling = lambda *args: sampling(*args)
    Runner.get_habana_paged_attn_buffers = lambda *args, **kwargs: buffers(*args, **kwargs)


def test_an_unknown_release_serves_with_its_own_code_and_is_named(own_engine):
    served = own_engine(as_a_later_release, tp=1, model=TinyModel(layers=1))

    assert "it does not know _prepare_sampling of vllm-gaudi" in served.status["resident_sampling"].why
    assert "it does not know get_habana_paged_attn_buffers" in served.status["decode_inputs"].why
    replaced = served.on_workers(lambda worker: list(vars(worker.model_runner)))[0]
    assert not {"_prepare_sampling", "_create_decode_input_data"} & set(replaced)
    assert served.generate(new_tokens=2).error < 1e-4
