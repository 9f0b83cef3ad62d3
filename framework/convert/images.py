"""Converts where a peer finds a job's images and how it scales them, and names those that it shows otherwise."""

from framework.convert.image_survey import ImageSurvey
from framework.convert.job import LLAMA_FACTORY, SWIFT, TEXT_KINDS, TRL, Job
from framework.convert.launch import find_beside
from framework.convert.sources import from_here

_WITHOUT_IMAGES = {"pt", *TEXT_KINDS} - {"seq_cls"}
_WITHOUT_IMAGES_IN_TRL = "rm", "reward", "cpo", "simpo", "orpo", "gkd"
# Qwen's types of model, with the side of the square that ms-swift takes for one token when it reads MAX_PIXELS.
_QWEN_TOKEN_SIDES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), 28),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), 32),
}
_SWIFT_VARIABLES = "MIN_PIXELS", "MAX_PIXELS", "IMAGE_MIN_TOKEN_NUM", "IMAGE_MAX_TOKEN_NUM", "SPATIAL_MERGE_SIZE"
_SWIFT_TOKENS = {"MIN": 4, "MAX": 16384}  # These are the defaults of qwen_vl_utils 0.0.14.
_SHORTEST_SIDE_IN_LLAMA_FACTORY = 28
_SCALED_TWICE = "before the model's processor scales it again. Scale the files, or set a limit in preprocessor.image"


def image_folders(job: Job) -> list[str]:
    """Return the folders in which the peer looks for a relative path, in its order."""
    if job.peer == LLAMA_FACTORY:
        folder = job.given.get("media_dir") or job.take("dataset_dir")
        return [from_here(find_beside(job.path, str(folder))), "."]
    root = job.environment.get("ROOT_IMAGE_DIR") if job.peer == SWIFT else None
    return [".", from_here(find_beside(job.path, root))] if root else ["."]


def convert_images(job: Job) -> None:
    """Set `dataset.image_folder`, `dataset.fetch_images` and `preprocessor.image`."""
    if not (job.images.count or job.images.traits):
        return
    is_blind = job.from_model(lambda files: files.skeleton is None)
    if is_blind and job.kind in _WITHOUT_IMAGES:  # The texts merely came with media, which no tool reads.
        job.images = ImageSurvey()
    if "other_media" in job.images.traits:
        job.leave(job.data_setting, "its rows have video or audio, and only text and images are trained here")
    if not job.images.count:
        return
    if is_blind:
        job.leave(job.data_setting, "its rows have images, and transformers has no class that shows this model any")
        return
    if job.kind in _WITHOUT_IMAGES:
        job.leave(job.data_setting, "its rows have images, which this objective does not take here")
    elif job.peer == TRL and job.kind in _WITHOUT_IMAGES_IN_TRL:
        job.leave(job.data_setting, "its rows have images, which this trainer of TRL's does not show the model")
    _convert_places(job)
    _check_rows(job)
    if job.peer == SWIFT:
        _convert_swift_limits(job)
    elif job.peer == LLAMA_FACTORY:
        _check_llama_factory_limits(job)


def _convert_places(job: Job) -> None:
    images = job.images
    folders = [folder for folder in image_folders(job) if folder in images.folders]
    job.put("dataset.image_folder", folders[0] if folders else None)
    if len(images.folders) > 1:
        job.leave(job.data_setting, f"its images lie in '{folders[0]}' and in '{folders[1]}'. Move them to the first")
    if images.unread:
        looked_in = " or ".join(f"'{folder}'" for folder in image_folders(job))
        job.leave(job.data_setting, f"{images.unread} could not be read from {looked_in}. Convert the job where it can")
    if "url" in images.traits and job.peer == LLAMA_FACTORY:
        job.leave(job.data_setting, "it names images by URL, which LLaMA-Factory cannot read. Set dataset.fetch_images")
    elif "url" in images.traits:
        job.put("dataset.fetch_images", True)
        job.notes.append(f"Training downloads the images that the rows name by URL, as {job.peer} does.")


def _check_rows(job: Job) -> None:
    traits = job.images.traits
    differences = {
        f"an image is transparent, which is white here, and {job.peer} may show the colour beneath": (
            "transparent" in traits
        ),
        f"an image's EXIF data turns it, which {job.peer} ignores": job.peer != TRL and "turned" in traits,
        "TRL keeps <image> as text, and here it marks an image's place": job.peer == TRL and "mark" in traits,
        "TRL gives plain texts with images no chat template": job.peer == TRL and not job.rows.has_messages,
        "ms-swift writes a row's objects into its text. Write them there yourself": (
            job.peer == SWIFT and "objects" in job.rows.columns
        ),
        "a row sets the size of its own images. Scale those files": job.peer == SWIFT and "own_size" in traits,
    }
    for difference, applies in differences.items():
        if applies:
            job.leave(job.data_setting, difference)
    if job.config.safe_get("preprocessor.train_turns") == "whole":
        setting = {TRL: "assistant_only_loss", SWIFT: "loss_scale", LLAMA_FACTORY: "train_on_prompt"}[job.peer]
        job.leave(setting, f"{job.peer}'s loss may cover the tokens that stand for an image, and here it never does")


def _convert_swift_limits(job: Job) -> None:
    """ms-swift scales Qwen's images by the processor's rule, but within limits of its own."""
    limit = job.number("max_pixels")
    if limit and limit > 0 and ("url" in job.images.traits or any(w * h > limit for w, h in job.images.sizes)):
        job.leave("max_pixels", f"ms-swift scales a larger image down {_SCALED_TWICE}")
    if job.model_type not in _QWEN_TOKEN_SIDES:
        return
    job.given |= {name: job.environment[name] for name in _SWIFT_VARIABLES if job.environment.get(name)}
    job.defaults["SPATIAL_MERGE_SIZE"] = 2
    if job.number("SPATIAL_MERGE_SIZE") != 2:
        job.leave("SPATIAL_MERGE_SIZE", "the model's processor decides it here")
    side = 2 * job.model_config["vision_config"]["patch_size"]
    for end, key in (("MIN", "shortest_edge"), ("MAX", "longest_edge")):
        pixels = job.number(f"{end}_PIXELS")
        usual = pixels // _QWEN_TOKEN_SIDES[job.model_type] ** 2 if pixels else _SWIFT_TOKENS[end]
        job.put(f"preprocessor.image.size.{key}", (job.number(f"IMAGE_{end}_TOKEN_NUM") or usual) * side**2)
    if any(2 * min(size) <= side for size in job.images.sizes):
        job.leave(job.data_setting, f"ms-swift scales an image with a side of up to {side // 2} pixels in its own way")


def _check_llama_factory_limits(job: Job) -> None:
    """Its limits change nothing if all images are within them."""
    areas = [width * height for width, height in job.images.sizes]
    most = job.number("image_max_pixels")
    least = job.number("image_min_pixels")
    is_qwen = job.model_type in _QWEN_TOKEN_SIDES
    if any(area > most for area in areas):
        job.leave("image_max_pixels", f"LLaMA-Factory scales a larger image down {_SCALED_TWICE}")
        job.put("preprocessor.image.max_pixels", most if is_qwen else None)
    if any(area < least for area in areas):
        job.leave("image_min_pixels", f"LLaMA-Factory scales a smaller image up {_SCALED_TWICE}")
    if is_qwen and any(min(size) < _SHORTEST_SIDE_IN_LLAMA_FACTORY for size in job.images.sizes):
        job.leave(job.data_setting, f"LLaMA-Factory stretches a side of under {_SHORTEST_SIDE_IN_LLAMA_FACTORY} pixels")
    if job.take("image_do_pan_and_scan"):
        job.leave("image_do_pan_and_scan", "each image is shown once here, without crops")
