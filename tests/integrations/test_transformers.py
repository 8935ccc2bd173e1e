"""`InvariantTrainer` on a tiny BERT, whose first token is a signal and whose second a shortcut."""

import os
import socket
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")

from circe_torch.integrations.transformers import InvariantTrainer  # noqa: E402
from circe_torch.testing import audit  # noqa: E402


def rows(count=640, seed=0, agreement=0.9):
    rng = np.random.default_rng(seed)
    label = rng.integers(2, size=count)
    signal = np.clip(rng.normal(4 + 3 * label, 2), 1, 10).round().astype(int)
    site = np.where(rng.random(count) < agreement, label, 1 - label)
    return [
        {"input_ids": [0, s, 11 + z], "label": y, "site": "NS"[z], "age": 2001.0 + z, "text": "a"}
        for s, y, z in zip(signal.tolist(), label.tolist(), site.tolist(), strict=True)
    ]


def bert(kind=transformers.BertForSequenceClassification, dropout=0.1, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    noise = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return kind(
        transformers.BertConfig(
            **sizes, **noise, num_attention_heads=1, initializer_range=0.2, **options
        )
    )


def arguments(folder, **options):
    defaults = {"max_steps": 12, "learning_rate": 3e-3, "per_device_train_batch_size": 16}
    defaults |= {"per_device_eval_batch_size": 128, "save_strategy": "no", "report_to": "none"}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False}
    return transformers.TrainingArguments(str(folder), **defaults | options)


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


@pytest.fixture
def make(tmp_path):
    def make(model=None, args=None, kind=InvariantTrainer, **options):
        own = {} if kind is transformers.Trainer else {"nuisance": "site"}
        options = {"train_dataset": rows(), **own, **options}
        return kind(model or bert(), arguments(tmp_path, **args or {}), **options)

    return make


@pytest.fixture
def train(make):
    def train(*args, **options):
        trainer = make(*args, **options)
        trainer.train()
        return trainer

    return train


def gap(trainer):
    test = rows(4000, seed=2, agreement=0.5)
    decisions = trainer.predict(test).predictions.argmax(1)
    label, site = (np.array([row[name] for row in test]) for name in ("label", "site"))
    rates = [[decisions[(label == y) & (site == z)].mean() for z in "NS"] for y in (0, 1)]
    return np.abs(np.diff(rates)).max(), (decisions == label).mean()


def test_the_shortcut_goes_and_the_saved_model_is_an_ordinary_one(train, tmp_path):
    args = {"max_steps": 200, "eval_strategy": "steps", "eval_steps": 50, "logging_steps": 50}
    data = {"train_dataset": rows(3200), "eval_dataset": rows(1000, seed=1)}
    plain, ours = train(args=args, kind=transformers.Trainer, **data), train(args=args, **data)
    (plain_gap, plain_accuracy), (our_gap, our_accuracy) = gap(plain), gap(ours)
    assert plain_gap > 0.6
    assert our_gap < plain_gap / 3
    assert our_accuracy > plain_accuracy + 0.1
    logged = {name for entry in ours.state.log_history for name in entry}
    assert {"dependence", "push", "eval_shifted_loss", "final_shifted_loss"} <= logged

    plain.save_model(tmp_path / "plain")
    ours.save_model(tmp_path / "ours")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "plain"))
    assert not any(b"circe_torch" in file.read_bytes() for file in (tmp_path / "ours").iterdir())
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(loaded.state_dict(), ours.model.state_dict(), rtol=0, atol=0)
    loader = ours.get_test_dataloader(rows(500, seed=3))
    assert audit(plain.model, loader).effect_size > 2 * audit(loaded, loader).effect_size


@pytest.mark.parametrize("step", [4, 10])  # within an epoch, and at its end
def test_a_resumed_run_equals_an_unbroken_one(make, train, tmp_path, step):
    args = {"max_steps": 16, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps"}
    args |= {"eval_steps": 2, "gradient_accumulation_steps": 2}
    data = {"train_dataset": rows(320), "eval_dataset": rows(100, seed=1)}
    unbroken, resumed = train(args=args, **data), make(args=args, **data)
    resumed.train(str(tmp_path / f"checkpoint-{step}"))
    assert torch.equal(weights(resumed), weights(unbroken))
    assert resumed.recipe.logs() == unbroken.recipe.logs()


def weighted(outputs, labels, num_items_in_batch):
    total = F.cross_entropy(outputs["logits"], labels, torch.tensor([1.0, 3.0]), reduction="sum")
    return total / num_items_in_batch


@pytest.mark.parametrize(
    ("args", "options"),
    [({}, {}), ({"label_smoothing_factor": 0.2}, {}), ({}, {"compute_loss_func": weighted})],
)
def test_without_the_penalty_the_training_is_the_trainers_own(train, args, options):
    args = args | {"gradient_accumulation_steps": 2, "optim": "sgd", "max_grad_norm": 0}
    model = bert(dropout=0)
    model.accepts_loss_kwargs = False  # or `Trainer` adds up BERT's means over the two batches
    plain = train(model, args, kind=transformers.Trainer, **options)
    ours = train(bert(dropout=0), args, weight=0, **options)
    torch.testing.assert_close(weights(ours), weights(plain), rtol=0, atol=1e-6)


def test_the_correction_keeps_a_loss_that_favours_one_class(train):
    # With no offset and next to no push, the correction has the whole shortcut to remove.
    options = {"eval_dataset": rows(500, seed=1), "args": {"max_steps": 80}}
    options |= {"offset": False, "weight": 1e-9}
    trainers = train(**options), train(compute_loss_func=weighted, **options)
    usual, favoured = (t.predict(rows(seed=2)).predictions.argmax(1).mean() for t in trainers)
    assert favoured > usual + 0.1


def test_every_kind_of_data_set_trains_alike(train):
    datasets = pytest.importorskip("datasets")

    class OnePass(torch.utils.data.IterableDataset):
        source = iter(rows())

        def __iter__(self):
            return self.source

    class InOrder(InvariantTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    table = datasets.Dataset.from_list(rows())
    kinds = rows(), table, table.with_format("torch"), table.to_iterable_dataset(), OnePass()
    first, *others = (train(bert(dropout=0), kind=InOrder, train_dataset=data) for data in kinds)
    for other in others:
        assert torch.equal(weights(other), weights(first))


def test_the_nuisance_may_be_several_columns_and_partly_unknown(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 would leave it at bf16
    data = rows()
    for row in data[::3]:
        row["site"] = None
    for row in data[1::7]:
        row["age"] = None
    options = {"nuisance": ["site", "age"], "train_dataset": data, "eval_dataset": data[:200]}
    trainer = train(args={"bf16": True}, **options)
    nuisance = next(iter(trainer.get_eval_dataloader()))["nuisance"]
    assert list(nuisance["age"][:16]) == [row["age"] for row in data[:16]]  # 2001 is not 2000
    assert np.isfinite(trainer.evaluate()["eval_shifted_loss"])
    assert not torch.equal(weights(trainer), weights(train(args={"bf16": True}, weight=0)))


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"num_labels": 1}, "regression"),
        ({"num_labels": 1, "problem_type": "multi_label_classification"}, "binary"),
    ],
)
def test_the_task_follows_the_config_and_a_layer_can_be_penalised(train, config, task):
    label = (lambda y: [float(y)]) if task == "binary" else float
    data = [row | {"label": label(row["label"])} for row in rows()]
    options = {"train_dataset": data, "eval_dataset": data[:200], "offset": False}
    output, layer = (train(bert(**config), layer=name, **options) for name in (None, "bert.pooler"))
    assert output.recipe.task == task
    assert not torch.equal(weights(output), weights(layer))


def test_only_the_first_evaluation_set_chooses_anything(train):
    args, validation = {"eval_strategy": "steps", "eval_steps": 3}, rows(200, seed=1)
    one, other = (
        train(bert(dropout=0), args, eval_dataset={"val": validation, "test": rows(200, seed)})
        for seed in (2, 3)
    )
    assert torch.equal(weights(one), weights(other))
    assert "eval_test_shifted_loss" in one.evaluate()


def test_the_trainers_own_choice_of_step_stands(train, tmp_path):
    args = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "shifted_loss"}
    trainer = train(args=args | {"greater_is_better": True}, eval_dataset=rows(200, seed=1))
    worst = type(trainer.model).from_pretrained(trainer.state.best_model_checkpoint)
    torch.testing.assert_close(worst.bert.state_dict(), trainer.model.bert.state_dict())


def test_new_rows_need_neither_the_nuisance_nor_labels(train):
    trainer, test = train(), rows(20, seed=1)
    expected = trainer.predict(test).predictions
    for keep in ["input_ids"], ["input_ids", "site"], ["input_ids", "label"]:
        bare = [{name: row[name] for name in keep} for row in test]
        assert np.array_equal(trainer.predict(bare).predictions, expected)


def test_each_call_of_train_starts_afresh(tmp_path):
    trainer = InvariantTrainer(
        model_init=lambda: bert(), args=arguments(tmp_path), train_dataset=rows(), nuisance="site"
    )
    trainer.train()
    first = weights(trainer)
    trainer.train()
    assert torch.equal(weights(trainer), first)


def test_a_lora_adapter_holds_the_correction(train, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS"))
    options = {"args": {"max_steps": 30}, "eval_dataset": rows(500, seed=1), "offset": False}
    trainer = train(model, **options)
    assert gap(trainer)[0] < 0.25
    trainer.save_model(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(bert(), tmp_path / "adapter").eval()
    tokens = torch.tensor([row["input_ids"] for row in rows(9)])
    torch.testing.assert_close(loaded(tokens).logits, trainer.model.eval()(tokens).logits)


class OwnLoss(transformers.BertForSequenceClassification):
    def forward(self, input_ids, labels=None):
        outputs = super().forward(input_ids)
        return {"loss": None if labels is None else weighted(outputs, labels, 16), **outputs}


class OwnTrainer(InvariantTrainer):
    def compute_loss(self, model, inputs, **_):
        return weighted(model(inputs["input_ids"]), inputs["labels"], 16)


def test_mistakes_are_named_before_any_step(make):
    lacking = [{"input_ids": [0, 1, 11], "label": 0}] * 30
    tagged = [{**row, "label": None, "labels": [0, 1, 0]} for row in rows(32)]
    tagger = bert(transformers.BertForTokenClassification)
    for options, message in [
        ({"nuisance": "sight"}, "train_dataset must have the column 'sight'"),
        ({"eval_dataset": lacking}, "eval_dataset must have the column 'site'"),
        ({"nuisance": [0, 1]}, "the name of a column"),
        ({"layer": "pooler"}, "nearest names are.*bert.pooler"),
        ({"model": bert(OwnLoss)}, "pass that loss as compute_loss_func"),
        ({"kind": OwnTrainer}, "leaves out the penalty"),
        ({"model": tagger, "train_dataset": tagged}, "one prediction for each row"),
        ({"model": bert(problem_type="multi_label_classification")}, "multi-label"),
        ({"task": "regression"}, "one output per target value"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make(**options).train()


def share_batches(folder, processes):
    batch = {"per_device_train_batch_size": 32 // processes, "max_steps": 30}
    batch |= {"eval_strategy": "steps", "eval_steps": 30}
    args = arguments(folder, optim="sgd", learning_rate=0.1, **batch)
    data = {"train_dataset": rows(), "eval_dataset": rows(301, seed=1)}  # not whole batches
    trainer = InvariantTrainer(bert(dropout=0), args, nuisance="site", **data)
    trainer.train()
    [evaluated] = (entry for entry in trainer.state.log_history if "eval_loss" in entry)
    return trainer.model.bert.state_dict(), evaluated["eval_dependence"], weights(trainer)


def work(rank, folder, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.save(share_batches(folder, 2), folder / f"{rank}.pt")
    torch.distributed.barrier()


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback interface")
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd's device threads forbid a fork")
def test_two_processes_equal_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(work, (tmp_path, port), nprocs=2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # The corrected last layer is left out: its cross-validation depends on the rows' order.
    torch.testing.assert_close(first[:2], share_batches(tmp_path, 1)[:2], rtol=0, atol=1e-3)
