"""What the census can find, and how close to the stock model is close enough."""

import torch

BATCHED = "Batched"
ONE_IMAGE = "One image a request"
ALONE = "One at a time"
TEXT_ONLY = "Text only"
REFUSED = "Refused"
UNBUILT = "Could not be built"
WRONG = "Wrong"
TOLERANCE = 2e-3


def error_of(output, log_probs):
    """How far our log-probabilities are off, or how far our tokens are from the likeliest.

    The last row of the stock model's `log_probs` is the one that our last token was chosen from.
    """
    tokens = output.prompt[1:] + output.tokens
    rows = log_probs[-len(tokens) :]
    theirs = rows[range(len(tokens)), [token.id for token in tokens]]
    ours = torch.tensor([token.log_prob for token in tokens])
    shortfall = (rows.amax(1) - theirs)[-len(output.tokens) :]
    return torch.cat([theirs - ours, shortfall]).abs().max()


def outcome_of(executor, errors):
    """Of a model that has answered, with the reason."""
    worst = float(torch.stack(errors).max())  # unlike Python's, this maximum keeps a NaN
    if not worst <= TOLERANCE:
        return WRONG, f"a log-probability is off by {worst:.2g}"
    outcome = BATCHED if executor.runner.name == "packed" else ALONE
    return outcome, "; ".join(executor.info.fallbacks)
