"""The model of the image solvers."""

from kernels.solver.dense_model import Dense


class Pixels(Dense):
    """An image that is stored pixel by pixel: the model of `nonlocal_gaussian` and `nonlocal_riemannian`.

    Parameters
    ----------
    values : ndarray of shape (H, W) or (H, W, C)
        The pixel values.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.Pixels(np.array([[0.0, 64.0], [128.0, 255.0]]))
    >>> model.predict(np.array([0, 1]), np.array([1, 0]))
    array([ 64., 128.])
    """
