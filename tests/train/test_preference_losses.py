"""DPO's and KTO's losses and gradients against those of TRL's own trainers, in fp32."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.data.prepare import choose_rows
from flash.engine.backend import Backend
from flash.engine.forward.packed import PackedForward
from flash.engine.packing import make_packs
from flash.train.algorithms.base import AlgorithmContext, PreferenceContext
from flash.train.algorithms.dpo import Dpo
from flash.train.algorithms.kto import Kto
from tests.support.harness.command import write_rows
from tests.support.harness.tasks import load_task, make_spec
from tests.support.models.tiny import CHATML, plan, trained_policy

BETA = 0.2
SMALL_PACK = 40
PAIRS = [("Two and two?", "four", "five, I think"), ("A colour?", "deep red", "cat"), ("Say hi", "hi", "ho")]
MARKS = [("Two and two?", "four", True), ("A colour?", "deep red", True), ("Say hi", "hi", True), ("Up?", "no", False)]


def turn(role, text):
    return [{"role": role, "content": text}]


ROWS = {
    "dpo": [
        {"prompt": turn("user", asked), "chosen": turn("assistant", good), "rejected": turn("assistant", bad)}
        for asked, good, bad in PAIRS
    ],
    "kto": [
        {"prompt": turn("user", asked), "completion": turn("assistant", answer), "label": label}
        for asked, answer, label in MARKS
    ],
}


def rows_of(name, model, folder):
    file = write_rows(folder / "rows.jsonl", ROWS[name])
    spec = make_spec(name, train={"beta": BETA, "eval_examples": 0}, dataset=file)
    return spec, choose_rows(spec, load_task(spec, folder), Renderer.load(ModelSource(str(model))), set()).rows


def trl_step(name, model, adapter, start, folder):
    """Its loss, with the gradients left on the adapter. It reads the same rows, and tokenizes them itself."""

    def with_adapter(path, **options):
        return PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), path, **options
        )

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if start:
        reference = with_adapter(start).merge_and_unload()
    tokenizer = AutoTokenizer.from_pretrained(model)
    # TRL would also train the line break after the last turn's end, which no model is asked to write.
    tokenizer.chat_template = CHATML.replace(
        "<|im_end|>\n", "<|im_end|>{% if not loop.last or add_generation_prompt %}{{ '\\n' }}{% endif %}"
    )
    common = {"output_dir": folder, "beta": BETA, "use_cpu": True, "bf16": False, "report_to": "none"}
    common |= {"gradient_checkpointing": False, "per_device_train_batch_size": len(ROWS[name])}
    if name == "dpo":
        trainer_class, config = trl.DPOTrainer, trl.DPOConfig(**common)
    else:
        trainer_class, config = trl.KTOTrainer, trl.KTOConfig(**common, desirable_weight=2 / 3, undesirable_weight=2)
    policy = with_adapter(adapter, is_trainable=True)
    trainer = trainer_class(
        policy, reference, config, train_dataset=Dataset.from_list(ROWS[name]), processing_class=tokenizer
    )
    examples = list(trainer.train_dataset)
    if name == "kto":  # TRL has shuffled them, and a row's neighbour gives its mismatched answer.
        examples.sort(key=lambda one: ROWS[name].index({key: one[key] for key in ROWS[name][0]}))
        for index, one in enumerate(examples):
            one["KL_completion_ids"] = examples[index - 1]["completion_ids"]
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(examples))
    loss.backward()
    return loss.item(), {key: weight.grad for key, weight in policy.named_parameters() if weight.grad is not None}


def save(policy, folder):
    folder.mkdir()
    policy.snapshot_adapter()(folder)
    return folder


# In small packs, the rows are several micro-batches, and the longest pair is cut apart.
@pytest.mark.parametrize(("has_start", "pack_tokens"), [(False, 512), (True, SMALL_PACK)])
@pytest.mark.parametrize(("name", "kind"), [("dpo", Dpo), ("kto", Kto)])
def test_the_loss_and_its_gradient_are_trls(tiny_model, tmp_path, name, kind, has_start, pack_tokens):
    policy = trained_policy(tiny_model)
    start = save(policy, tmp_path / "start") if has_start else None
    backend = Backend(PackedForward(policy, plan(pack_tokens)))
    spec, rows = rows_of(name, tiny_model, tmp_path)
    preferences = PreferenceContext(backend.reference_model(start), None, rows, longest=1024)
    algorithm = kind.build(AlgorithmContext(spec.train, backend, None, None, start, preferences))
    batch = algorithm.batch(rows, 0)
    # Towards all the answers, so that KTO's KL is above the 0 at which it is clamped.
    backend.forward_backward(batch.samples, "cross_entropy")
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight -= 0.01 * weight.grad.sign()
            weight.grad = None

    loss = algorithm.forward_backward(backend, rows, batch, 1).value
    expected, gradients = trl_step(name, tiny_model, save(policy, tmp_path / "now"), start, tmp_path / "trl")
    ours = {key: weight.grad for key, weight in policy.peft.named_parameters() if weight.grad is not None}
    assert ours.keys() == gradients.keys()
    worst = max((ours[key] - gradients[key]).abs().max() for key in ours)
    print(f"the loss differs by {abs(loss - expected):.1e}, and the gradient by {worst:.1e}")
    assert name == "dpo" or batch.metrics["kl"] > 0.1
    assert loss == pytest.approx(expected, abs=1e-5)
    assert max(gradient.abs().max() for gradient in gradients.values()) > 0.01
    torch.testing.assert_close(ours, gradients, atol=1e-5, rtol=0)


def test_a_pair_shares_its_prompt_in_the_pack(tiny_model, tmp_path):
    row = rows_of("dpo", tiny_model, tmp_path)[1][1]
    (pack,) = make_packs(row.samples, 512)
    prompt = row.samples[0].trained[0]
    assert len(pack.tokens) == prompt + len("deep red") + len("cat")


def test_a_pair_in_one_pack_is_scored_by_the_pass_that_trains_it(tiny_model, tmp_path):
    passes = []
    backend = Backend(PackedForward(trained_policy(tiny_model), plan(SMALL_PACK), tick=lambda: passes.append(1)))
    rows = rows_of("dpo", tiny_model, tmp_path)[1]
    assert backend.micro_batches([row.samples for row in rows]) == [[1], [2], [0]]
    known = {row.example.number: [0.0, 0.0] for row in rows}
    algorithm = Dpo(BETA, backend.reference_model(None), known)
    algorithm.forward_backward(backend, rows, algorithm.batch(rows, 0), 1)
    assert len(passes) == 1 + 1 + 2 * 2  # Each answer of the pair that is cut apart is scored first.
