import pytest
import torch
from torch import distributions as D

import torch_weft
from tests.helpers import assert_matches_cpu, assert_same


def matrix(p):
    return p.diag() + 0.1


# Each is made from three probabilities that sum to one.
FAMILIES = {
    "Bernoulli": D.Bernoulli,
    "Beta": lambda p: D.Beta(p + 1, 2 * p + 1),
    "Binomial": lambda p: D.Binomial(7, p),
    "Categorical": D.Categorical,
    "Cauchy": lambda p: D.Cauchy(p, p),
    "Chi2": lambda p: D.Chi2(9 * p),
    "ContinuousBernoulli": D.ContinuousBernoulli,
    "Dirichlet": lambda p: D.Dirichlet(p + 1),
    "Exponential": D.Exponential,
    "FisherSnedecor": lambda p: D.FisherSnedecor(p + 5, p + 9),
    "Gamma": lambda p: D.Gamma(p + 1, p),
    "Geometric": D.Geometric,
    "Gumbel": lambda p: D.Gumbel(p, p),
    "HalfNormal": D.HalfNormal,
    "Kumaraswamy": lambda p: D.Kumaraswamy(p + 1, p + 2),
    "LKJCholesky": lambda p: D.LKJCholesky(3, p[0] + 1),
    "Laplace": lambda p: D.Laplace(p, p),
    "LogNormal": lambda p: D.LogNormal(p, p),
    "LowRankMultivariateNormal": lambda p: D.LowRankMultivariateNormal(p, p[:, None], p),
    "MixtureSameFamily": lambda p: D.MixtureSameFamily(D.Categorical(p), D.Normal(p, p)),
    "Multinomial": lambda p: D.Multinomial(5, p),
    "MultivariateNormal": lambda p: D.MultivariateNormal(p, matrix(p)),
    "NegativeBinomial": lambda p: D.NegativeBinomial(4, p),
    "Normal": lambda p: D.Normal(p, p),
    "OneHotCategorical": D.OneHotCategorical,
    "Pareto": lambda p: D.Pareto(p, p + 4),
    "Poisson": lambda p: D.Poisson(9 * p),
    "RelaxedOneHotCategorical": lambda p: D.RelaxedOneHotCategorical(p[0] + 1, p),
    "StudentT": lambda p: D.StudentT(p + 5, p, p),
    "Uniform": lambda p: D.Uniform(p, 3 * p),
    "VonMises": lambda p: D.VonMises(p, p + 1),
    "Weibull": lambda p: D.Weibull(p, p + 1),
    "Wishart": lambda p: D.Wishart(p[0] + 4, matrix(p)),
}
SAMPLES = 1000


def probabilities(device):
    return torch.tensor([0.2, 0.35, 0.45], dtype=torch.float64).to(device).requires_grad_()


def density_and_slope(name, values):
    p = probabilities(values.device)
    density = FAMILIES[name](p).log_prob(values)
    return density.detach(), torch.autograd.grad(density.sum(), p)


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("name", FAMILIES)
def test_samples_and_densities(name):
    with torch_weft.configure(strict=True):
        samples = FAMILIES[name](probabilities("weft")).sample((SAMPLES,))
        assert_same(density_and_slope(name, samples), density_and_slope(name, samples.cpu()))
    # The mean log-density of the samples is within five standard errors of that of the CPU's.
    reference = FAMILIES[name](probabilities("cpu").detach())
    ours, theirs = map(reference.log_prob, (samples.cpu(), reference.sample((SAMPLES,))))
    error = ((ours.var(0) + theirs.var(0)) / SAMPLES).sqrt()
    assert ((ours.mean(0) - theirs.mean(0)).abs() <= 5 * error + 1e-9).all()


def test_densities_through_xla(compiled):
    names = ["Beta", "Categorical", "MultivariateNormal", "Poisson"]
    D.Distribution.set_default_validate_args(False)  # each check would be a program
    try:
        samples = {name: FAMILIES[name](probabilities("cpu")).sample((4,)) for name in names}
        assert_matches_cpu(lambda d: [density_and_slope(n, x.to(d)) for n, x in samples.items()])
    finally:
        D.Distribution.set_default_validate_args(True)


@pytest.mark.parametrize("name", ["Gamma", "Normal"])
def test_reparameterised_gradient_of_the_mean(name):
    p = probabilities("weft")
    (expected,) = torch.autograd.grad(FAMILIES[name](p).mean.sum(), p)
    (estimate,) = torch.autograd.grad(FAMILIES[name](p).rsample((20000,)).mean(0).sum(), p)
    assert_same(estimate, expected.cpu(), rtol=0.05, atol=0)


def test_sigmoid_transform_at_large_inputs(mode):
    def program(device):
        x = torch.tensor([-200.0, -88.0, -20.0, 0.0, 20.0, 88.0, 200.0]).to(device)
        transform = D.SigmoidTransform()
        y = transform(x)
        return y, transform.inv(y), transform.log_abs_det_jacobian(x, y)

    assert_matches_cpu(program)


def test_normal_from_an_ill_conditioned_precision_matrix(mode):
    grid = torch.arange(10.0)
    precision = (-((grid - grid[:, None]) ** 2) / 2).exp() * torch.outer(4**-grid, 4**-grid)

    def program(device):
        zeros = torch.zeros(10).to(device)
        normal = D.MultivariateNormal(zeros, precision_matrix=precision.to(device))
        return normal.log_prob(zeros + 1), normal.scale_tril.diagonal()

    assert torch.linalg.cond(precision.double()) > 1e10
    assert_matches_cpu(program, rtol=1e-5, atol=0)
