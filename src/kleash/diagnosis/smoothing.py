"""A smooth curve through noisy evaluations, so that one lucky evaluation is not taken for the peak."""

import numpy as np
from scipy.special import softmax

from kleash.diagnosis.statistics import Values

# The priors that are averaged over. A curve bends over this share of the run's whole distance...
_LENGTHS = (0.1, 0.3, 1.0, 3.0)
# ...and varies by this multiple of the observed spread.
_HEIGHTS = (0.25, 1.0, 4.0)


def smoothed(distances: Values, means: Values, errors: Values) -> Values:
    """The curve at each of the distances, given noisy `means` and their standard `errors`. All are [points].

    It is the posterior mean of a Gaussian process with a Matérn 3/2 kernel, averaged over the priors by their
    marginal likelihood (Rasmussen and Williams, 2006). No shape is assumed: a point moves toward its
    neighbours only as far as its error allows, so a judge with no noise keeps even a sharp peak.
    """
    spread = means.std()
    if spread == 0:
        return means
    values, noise = (means - means.mean()) / spread, (errors / spread) ** 2 + 1e-9
    apart = np.abs(distances[:, None] - distances) / (np.ptp(distances) or 1)
    curves, log_likelihoods = [], []
    for length in _LENGTHS:
        scaled = 3**0.5 * apart / length
        for height in _HEIGHTS:
            covariance = height**2 * (1 + scaled) * np.exp(-scaled) + np.diag(noise)
            weights = np.linalg.solve(covariance, values)
            curves.append(values - noise * weights)
            log_likelihoods.append(-(values @ weights + np.linalg.slogdet(covariance)[1]) / 2)
    return means.mean() + spread * (softmax(log_likelihoods) @ np.array(curves))
