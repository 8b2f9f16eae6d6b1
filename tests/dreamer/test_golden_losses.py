"""The public losses against outputs recorded from NM512/dreamerv3-torch at commit 6ef8646."""

from torch import tensor
from torch.testing import assert_close

from replaysvc_dreamer import losses

NUMBERS = tensor([0.0, 1000000000.0, -1000000000.0, 19.84, 8.01, 1.85, 18.64, -13.56])
# One for each of the 255 bins, in hundredths.
LOGITS = tensor([
    -59, 27, -96, -24, -70, -116, 70, 20, 139, 81, 56, 108, 110, -18, -225, -145, 14, -158, -32,
    -30, 188, -7, 16, -77, -6, 91, -139, 269, -11, 29, -16, -3, 10, -122, 73, 117, -93, 55, 7,
    -44, -73, 116, -1, -84, 14, 94, -19, -64, 45, 114, 25, -178, -3, -102, -60, -101, 43, 148,
    -179, 161, -70, -19, -100, -83, 41, 41, 26, 110, -51, 10, -65, 73, -146, 161, 9, -126, 25,
    -50, -104, 73, 131, -116, 12, -16, 66, 119, 82, -91, -35, 76, -59, -76, 134, 60, -10, -15,
    125, 51, 95, 130, 87, -56, 129, 82, -146, -126, 112, 157, 256, -23, -1, 186, 155, 35, 9, 61,
    71, -178, 35, 120, -71, -62, -23, -79, -161, -187, 54, 66, 27, 56, -32, 151, -136, -98, 151,
    64, -75, -92, 57, -11, 52, 11, 27, 132, 4, -64, -81, -69, 42, -21, -84, -42, 68, -52, 179, 59,
    31, 152, 121, -182, -95, -135, 338, -240, 84, 117, 53, 162, 95, 35, 157, 172, 172, -30, 24,
    134, -11, 31, 150, 50, -57, 84, 178, -20, -114, -65, -10, 69, -54, 90, -88, 53, 171, 79, 102,
    98, 91, 105, -52, 135, 56, -91, -44, -60, -97, 125, 121, -53, 40, 244, -38, 43, 165, -43, -27,
    -144, -31, -42, 28, 36, -8, 34, 95, -138, 1, -187, 180, 28, 22, 94, 147, -56, 57, -13, 34, 37,
    38, -58, -57, -13, 234, -62, -12, -144, -111, -112, 76, 51, 104, 8, 143, -18, 83, -192, -34,
]) / 100  # fmt: skip


def agree(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=0)


def test_symlog():
    theirs = tensor([0.0, 20.723267, -20.723267, 3.036874, 2.198335, 1.047319, 2.977568, -2.678278])
    agree(losses.symlog(NUMBERS), theirs)
    assert_close(losses.symexp(theirs), NUMBERS, atol=0, rtol=1e-4)


def test_twohot():
    theirs = tensor([5.52758, 6.52758, 6.77758, 6.96348, 6.06095, 5.5479, 6.98187, 6.19914])
    agree(losses.twohot_loss(LOGITS.expand(len(NUMBERS), -1), NUMBERS), theirs)
    agree(losses.twohot_mean(LOGITS), tensor(1.797834))


def test_symlog_loss():
    prediction = tensor([[[0.6, 0.18, 0.14, -0.36], [0.48, -0.24, -1.35, 0.27]]])
    target = tensor([[[-3.37, 14.02, 4.84, -7.03], [-8.27, 1.01, 1.95, -11.8]]])
    agree(losses.symlog_loss(prediction, target), tensor([[16.311533, 22.069721]]))


def test_continue_loss():
    logit = tensor([[-0.5, -1.73, 0.97], [1.9, 0.46, -3.89]])
    is_terminal = tensor([[0.0, 1.0, 0.0], [0.0, 0.0, 0.0]])
    theirs = tensor([[0.974077, 0.16321, 0.321419], [0.139387, 0.489367, 3.910239]])
    agree(losses.continue_loss(logit, is_terminal), theirs)


def test_kl_loss_and_gradients():
    """Two steps of three latents. The first is below the free nat, and so has no gradient."""
    posterior = (
        tensor(
            [
                [1.11, 1.18, 0.9, 2.08, 0.18, 2.96, -0.5, 0.98, 1.55, -1.94, -1.35, 1.55],
                [1.24, -1.01, -0.65, -1.45, -1.0, -0.82, 1.27, 1.97, -2.21, 3.75, 2.39, 0.21],
            ]
        )
        .reshape(1, 2, 3, 4)
        .requires_grad_()
    )
    prior = (
        tensor(
            [
                [1.29, 1.18, 0.82, 2.08, 0.47, 2.5, -0.37, 0.74, 1.67, -2.02, -1.52, 1.68],
                [-0.8, -1.02, 2.62, 2.14, 0.88, -1.79, 2.73, -2.69, 0.2, -1.63, -3.15, -1.83],
            ]
        )
        .reshape(1, 2, 3, 4)
        .requires_grad_()
    )
    loss = losses.kl_loss(posterior, prior)
    loss.sum().backward()
    agree(loss, tensor([[0.6, 4.058741]]))
    assert not posterior.grad[0, 0].any() and not prior.grad[0, 0].any()
    agree(
        posterior.grad[0, 1],
        tensor(
            [
                [0.077156, -0.007862, -0.046773, -0.022521],
                [-0.01239, -0.004949, -0.108692, 0.12603],
                [-0.001367, 0.005168, 0.003275, -0.007077],
            ]
        ),
    )
    agree(
        prior.grad[0, 1],
        tensor(
            [
                [-0.323225, -0.027941, 0.211297, 0.139869],
                [0.033055, -0.012389, 0.162994, -0.18366],
                [0.361859, -0.319198, -0.078389, 0.035729],
            ]
        ),
    )
    plain = losses.kl_loss(posterior, prior, dynamics_scale=1, representation_scale=0, free_nats=0)
    agree(plain, tensor([[0.025219, 6.764568]]))


def test_lambda_return():
    reward = tensor([[1.0, 1.18, -2.15, -0.13, 0.51, 1.57], [0.99, 0.56, 0.67, 1.09, 1.34, -1.15]])
    value = tensor([[4.4, -3.98, 3.48, 0.34, -8.7, 2.19], [-5.26, 1.38, -0.88, -6.64, 3.38, 3.06]])
    discount = tensor([[0.19, 0.26, 0.84, 0.0, 0.02, 0.24], [0.98, 0.08, 0.69, 0.0, 0.15, 0.5]])
    theirs = tensor(
        [[0.607688, -2.10758, -0.13, 0.541116, 2.0956], [0.668434, 1.354135, 1.09, 1.4195, 0.38]]
    )
    agree(losses.lambda_return(reward.T, value.T, discount.T), theirs.T)
