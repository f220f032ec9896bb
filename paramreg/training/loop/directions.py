"""Whether a metric is better low or high, going by its name."""

import re
from typing import Literal, TypeAlias

Direction: TypeAlias = Literal["lowest", "highest"]

_LOSS = re.compile("loss|neg(ative)?.log.lik|cross.entropy")
_LOWEST = re.compile(
    r"err|errors?|n?r?msl?e|mae|s?mape|perplexity|ppl|nll|[wce]er|bpc|bpb|bits|xent|"
    r"crossentropy|brier|fid|kl|ece|distance|deviance|regret|hamming"
)
_HIGHEST = re.compile(
    r"acc|accuracy|auc|auroc|auprc|ap|map|mrr|ndcg|f|p|r|precision|recall|top|hits?|bleu|rougel?|"
    r"m?iou|dice|psnr|ssim|mcc|kappa|pearson|spearman|correlation|likelihood|reward|return|score"
)


def usual_direction(metric: str) -> Direction | None:
    """The direction of a well-known metric, such as ``val_rmse`` or ``p@5``. Otherwise None."""
    name = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", metric).lower()
    words = re.findall("[a-z]+", name)
    if _LOSS.search(name) or any(map(_LOWEST.fullmatch, words)):
        return "highest" if words[:1] == ["neg"] and "likelihood" not in words else "lowest"
    return "highest" if any(map(_HIGHEST.fullmatch, words)) else None


def direction_of(metric: str, chosen: Direction | None) -> Direction:
    """``train.best_is`` if it is set, else the usual direction, else "highest"."""
    return chosen or usual_direction(metric) or "highest"
