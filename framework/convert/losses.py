"""Converts the settings of a peer's job that choose its objective and its loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.config.peer_keys import SAME_VALUE
from framework.convert.batches import average_of_means, division_of
from framework.convert.job import LLAMA_FACTORY, SWIFT, TRAINERS_OF_KINDS, TRL, Job
from framework.convert.online import convert_rewards, convert_sampling
from framework.convert.retrieval import retrieval_loss

Section = dict[str, Any]
LossOptions = Mapping[str, set[str]]
# For some options, the peers' names that `SAME_VALUE` does not list.
_OTHER_NAMES = {
    "mask_truncated_completions": ["overlong_filter"],
    "sapo_temperature_pos": ["tau_pos"],
    "sapo_temperature_neg": ["tau_neg"],
}
_WITHOUT_REFERENCE = "orpo", "simpo", "cpo"


def convert_loss(job: Job, loss_options: LossOptions) -> None:
    """Set the trainer, the loss and how it samples. `loss_options` has the keys that each of our losses takes."""
    trainer = TRAINERS_OF_KINDS[job.kind]
    job.put("train.type", trainer)
    converters = {
        "sft-trainer": _likelihood_loss,
        "dpo-trainer": _preference_loss,
        "kto-trainer": _unpaired_loss,
        "reward-trainer": _reward_loss,
        "grpo-trainer": _policy_loss,
        "distill-trainer": _distillation_loss,
        "classification-trainer": _class_loss,
    }
    loss = converters[trainer](job, loss_options) if trainer in converters else retrieval_loss(job)
    job.put("train.loss", loss)
    has_reference = trainer in ("dpo-trainer", "kto-trainer", "grpo-trainer") and loss.get("beta") != 0
    if has_reference and loss["type"] not in _WITHOUT_REFERENCE and not loss.get("reference_free"):
        job.carry("ref_model")
    job.take("ref_model")
    _convert_router_loss(job)


def _chosen(job: Job, loss_options: LossOptions, setting: str, default: str) -> list[str]:
    """Return the losses that `setting` names, or else the default."""
    names = job.items(setting) or [default]
    if all(name in loss_options for name in names):
        return names
    job.leave(setting, f"there is no such loss, and {default} takes its place")
    return [default]


def _section(job: Job, loss_options: LossOptions, names: Sequence[str]) -> Section:
    """Return these losses, with the peer's value for each of their options that it has too."""
    options = {option for name in names for option in loss_options[name]}
    section: Section = {"type": list(names) if len(names) > 1 else names[0]}
    for option in sorted(options | {"loss_weights"} if len(names) > 1 else options):
        aliases = [name for name, key in SAME_VALUE.items() if key == f"train.loss.{option}"]
        value = job.take(option, *aliases, *_OTHER_NAMES.get(option, []))
        if value is not None and (value or option not in ("rpo_alpha", "label_smoothing")):
            section[option] = value
    return section


def _likelihood_loss(job: Job, loss_options: LossOptions) -> Section:
    if job.take("loss_type") not in (None, "nll", "chunked_nll", "cross_entropy"):
        job.leave("loss_type", "cross-entropy takes its place")
    if job.peer == LLAMA_FACTORY and (job.kind == "pt" or job.take("train_on_prompt")):
        job.leave(
            "stage" if job.kind == "pt" else "train_on_prompt",
            "LLaMA-Factory's mean also counts each row's first token, which nothing predicts. So its loss is lower by "
            "one part in a row's length",
        )
    return {"type": "cross-entropy"}


def _preference_loss(job: Job, loss_options: LossOptions) -> Section:
    setting = "pref_loss" if job.peer == LLAMA_FACTORY else "loss_type"
    if job.kind in ("cpo", "simpo") and job.peer != LLAMA_FACTORY:
        loss = _contrastive_loss(job, loss_options)
    elif job.kind in _WITHOUT_REFERENCE:
        loss = _section(job, loss_options, [job.kind])
    else:
        loss = _section(job, loss_options, _chosen(job, loss_options, setting, "sigmoid"))
    names = loss["type"] if isinstance(loss["type"], list) else [loss["type"]]
    _check_preference_options(job, loss, names)
    if loss.get("rpo_alpha") or loss.get("cpo_alpha") or {"orpo", "sft"} & set(names):
        is_by_pair = job.peer == LLAMA_FACTORY
        loss["nll_average"] = "pairs" if is_by_pair else average_of_means(job, "chosen tokens", "tokens", "pairs")
    return loss


def _contrastive_loss(job: Job, loss_options: LossOptions) -> Section:
    """The peers' trainer of CPO adds the NLL to each of its losses, SimPO among them."""
    job.take("loss_type")
    name = job.given.get("loss_type") or ("simpo" if job.kind == "simpo" else "sigmoid")
    if name not in ("sigmoid", "simpo", "hinge", "ipo"):
        job.leave("loss_type", "there is no such loss, and cpo takes its place")
    if name not in ("simpo", "hinge", "ipo"):
        return _section(job, loss_options, ["cpo"])
    loss = _section(job, loss_options, [name]) | ({} if name == "simpo" else {"reference_free": True})
    weight = job.number("cpo_alpha")
    return loss | ({"rpo_alpha": weight} if weight else {})


def _check_preference_options(job: Job, loss: Section, names: Sequence[str]) -> None:
    """Deal with the options that have our names, and mean something else in the peer."""
    if (job.peer, job.kind) == (TRL, "dpo") and "sigmoid" in names and "label_smoothing" in loss:
        if {"robust", "exo_pair", "aot", "aot_unpaired"} & set(names):
            job.leave("label_smoothing", "TRL does not smooth the loss sigmoid, and here all of a mixture are smoothed")
        else:
            del loss["label_smoothing"]  # TRL ignores it.
    if job.peer != TRL and "ld_alpha" in loss:
        job.leave("ld_alpha", f"{job.peer} weights only the trained model's tokens, and we the reference's too")
    if job.peer == LLAMA_FACTORY and names[0] in ("hinge", "ipo"):
        trained = "sigmoid" if names[0] == "hinge" else "sigmoid_norm"
        job.leave(
            "pref_loss",
            f"LLaMA-Factory 0.9.5 with TRL 0.24 trains the loss {trained} under this name, and here it is the real "
            f"{names[0]}. To train what it did, set train.loss.type={trained}",
        )
    if job.peer == SWIFT and "bco_pair" in names:
        job.leave("loss_type", "ms-swift's bco_pair subtracts a running mean of the rewards, and ours does not")
    division = division_of(job)
    if {"aot", "aot_unpaired"} & set(names) and division.each < division.rows:
        job.leave("per_device_train_batch_size", f"{job.peer} sorts each micro-batch for aot, and we the whole step")
    if (job.peer, job.kind) == (TRL, "orpo"):
        job.leave("trainer", "the NLL of TRL's ORPO covers the prompt too, and ours only the chosen answer")


def _unpaired_loss(job: Job, loss_options: LossOptions) -> Section:
    names = _chosen(job, loss_options, "loss_type", "kto")
    if names == ["kto"]:
        job.leave(
            "stage" if job.peer == LLAMA_FACTORY else "loss_type",
            f"{job.peer} estimates KTO's KL term for each micro-batch, from the answers of neighbouring rows. Here it "
            "is estimated for the whole step, from answers that the seed draws",
        )
    return _section(job, loss_options, names)


def _reward_loss(job: Job, loss_options: LossOptions) -> Section:
    job.put("model.new_head", "random")
    job.take("num_labels")
    if job.peer == LLAMA_FACTORY and job.model_config.get("summary_dropout_prob", 0.1):
        job.leave("stage", "LLaMA-Factory's value head has dropout, and a reward model here has none")
    return _section(job, loss_options, ["bradley-terry"])


def _class_loss(job: Job, loss_options: LossOptions) -> Section:
    """ms-swift's labels are the numbers of the classes."""
    count = job.number("num_labels") or len(job.model_config.get("id2label") or ())
    if job.take("problem_type") == "regression" or count == 1:
        job.leave("problem_type", "a classifier here predicts classes, and no number")
    elif count:
        job.put("model.labels", [str(number) for number in range(count)])
    job.put("model.new_head", "random")
    return {"type": "classification"}


def _policy_loss(job: Job, loss_options: LossOptions) -> Section:
    job.carry("num_generations")
    job.put("train.rollout.num_generations_eval", job.number("num_generations_eval"))
    convert_sampling(job)
    convert_rewards(job)
    if job.kind == "rloo":
        names = ["rloo"]
    elif job.take("loss_type") == "bnpo":
        names = [average_of_means(job, "tokens", "dapo", "grpo")]
    else:
        names = _chosen(job, loss_options, "loss_type", "dapo")
    loss = _section(job, loss_options, names)
    if job.peer == SWIFT:
        loss |= _swift_advantages(job)
        if loss["mask_truncated_completions"] and names[0] in ("dapo", "cispo"):
            job.leave("overlong_filter", "ms-swift's mean still counts the tokens that it masks, and ours does not")
    if loss.get("num_iterations", 1) > 1:
        job.leave("num_iterations", f"{job.peer} counts each update as a step of its schedule, and here they are one")
    if loss.get("importance_sampling_level") == "sequence_token":  # With one advantage, it has the same gradient.
        loss["importance_sampling_level"] = "sequence"
    if isinstance(loss.get("scale_rewards"), bool):
        loss["scale_rewards"] = "group" if loss["scale_rewards"] else "none"
    if loss.get("scale_rewards") == "gdpo":
        job.leave("scale_rewards", "the rewards are summed before they are scaled here")
        loss["scale_rewards"] = "group"
    return loss


def _swift_advantages(job: Job) -> Section:
    estimator = job.take("advantage_estimator")
    if estimator not in ("grpo", "rloo"):
        job.leave("advantage_estimator", "there are only grpo and rloo here")
    is_rloo = estimator == "rloo"
    in_reward = job.take("kl_in_reward")
    return {
        "scale_rewards": job.take("scale_rewards") or ("none" if is_rloo else "group"),
        "leave_one_out": is_rloo,
        "kl_in_reward": estimator != "grpo" if in_reward is None else in_reward,
        "use_bias_correction_kl": False,
    }


def _distillation_loss(job: Job, loss_options: LossOptions) -> Section:
    job.carry("teacher_model", "teacher_model_name_or_path")
    job.put("teacher.revision", job.take("teacher_model_revision"))
    on_policy = 1 if job.kind == "distillation" else job.number("lmbda")
    job.put("train.on_policy", on_policy)
    if on_policy:
        convert_sampling(job)
    else:
        job.take("max_new_tokens", "max_completion_length")
    loss = _section(job, loss_options, ["jsd"])
    if (job.peer, job.kind) == (TRL, "gkd"):
        loss["temperature"] = 1.0  # Its temperature is only for sampling.
    if job.peer == SWIFT:
        loss["average"] = average_of_means(job, "tokens", "tokens", "rows")
    if job.take("gkd_logits_topk"):
        job.leave("gkd_logits_topk", "all of the vocabulary is compared. train.teacher_top_k is a similar option")
    return loss


def _convert_router_loss(job: Job) -> None:
    name = "moe_aux_loss_coef" if job.peer == LLAMA_FACTORY else "router_aux_loss_coef"
    weight = job.number(name)
    if weight is None and job.peer == TRL and job.kind in ("sft", "dpo", "kto", "grpo", "rloo"):
        config = job.model_config
        weight = job.defaults[name] = config.get(name) if "output_router_logits" in config else None
    if not weight:
        return
    job.put("train.router_loss_coefficient", weight)
    division = division_of(job)
    if division.each < division.rows or job.kind not in ("sft", "pt"):
        job.leave(name, f"{job.peer} balances the experts within each micro-batch, and we over the step's tokens")
