"""The `slf_tsp` network as a parallel Numba kernel, in float32, with every inner loop over contiguous memory."""

import numba
import numpy as np
from numpy import float32 as f32

_MAX_BATCH_SIZE = 32


@numba.njit(fastmath=True, error_model="numpy", inline="always")
def _compute_activation(y: f32) -> f32:
    """Return the SLF activation of the potential `y`."""
    # The [7/6] Padé approximant of tanh, with an error of 1e-4. Unlike a call to libm, it can be vectorized.
    u = min(max(f32(25) * y, f32(-4.97)), f32(4.97))
    u_squared = u * u
    tanh = u * (f32(135135) + u_squared * (f32(17325) + u_squared * (f32(378) + u_squared)))
    tanh /= f32(135135) + u_squared * (f32(62370) + u_squared * (f32(3150) + u_squared * f32(28)))
    x = f32(0.5) + tanh * f32(1 / 6) + y * (f32(-1 / 3) + y * (f32(1) + y * f32(5 / 3)))
    return min(max(x, f32(0)), f32(1))


@numba.njit(fastmath=True, error_model="numpy", parallel=True)
def _advance_batches(batches: np.ndarray, distances: np.ndarray, steps: int) -> None:
    """Advance the potentials in `batches` in place, in parallel over the batches.

    `batches` has the shape (batch, city, position × restart), so adjacent positions are `batch_size` entries apart.
    """
    n, row_length = batches.shape[1:]
    batch_size = row_length // n
    for batch_index in numba.prange(len(batches)):
        y = batches[batch_index]
        x, distance_sums = np.empty_like(y), np.empty_like(y)
        # One row of `distance_sums`, extended cyclically by one position at each end.
        padded_row = np.empty(row_length + 2 * batch_size, f32)
        row_sums, column_sums = np.empty(row_length, f32), np.empty(row_length, f32)
        z = f32(0.8)  # the self-feedback
        for _ in range(steps):
            column_sums[:] = 0
            for i in range(n):
                for k in range(row_length):
                    x[i, k] = _compute_activation(y[i, k])
                for k in range(row_length):
                    column_sums[k] += x[i, k]
            np.dot(distances, x, distance_sums)
            for i in range(n):
                x_row, y_row, distance_row = x[i], y[i], distance_sums[i]
                # Entry k of these views, and of `padded_row`, is at the current, the next and the previous position.
                at_current, at_next = padded_row[batch_size:], padded_row[2 * batch_size :]
                for k in range(row_length):
                    at_current[k] = distance_row[k]
                for k in range(batch_size):
                    last, first = distance_row[row_length - batch_size + k], distance_row[k]
                    padded_row[k], at_current[row_length + k], row_sums[k] = last, first, 0
                # Sum the row into the first position of `row_sums`, then copy the sums to the other positions.
                for j in range(n):
                    at_position = x_row[j * batch_size :]
                    for k in range(batch_size):
                        row_sums[k] += at_position[k]
                for j in range(1, n):
                    at_position = row_sums[j * batch_size :]
                    for k in range(batch_size):
                        at_position[k] = row_sums[k]
                for k in range(row_length):
                    force = f32(2) * x_row[k] + f32(1) - row_sums[k] - column_sums[k] - padded_row[k] - at_next[k]
                    y_row[k] += f32(0.4) * force - z * (x_row[k] - f32(0.5))
            z *= f32(0.998)


def run_numba_slf(states: np.ndarray, distances: np.ndarray, steps: int) -> np.ndarray:
    """Return the final states for the initial `states`, which have the shape (restart, city, position).

    The kernel has a batch's restarts on the last axis, as jaxnet does, so that they fill the SIMD registers.
    """
    from threadpoolctl import threadpool_limits

    restart_count, n = len(states), len(distances)
    batch_size = min(_MAX_BATCH_SIZE, restart_count)
    batch_count = -(-restart_count // batch_size)
    padded_states = np.resize(states, (batch_count, batch_size, n, n))
    batches = np.ascontiguousarray(np.moveaxis(padded_states, 1, -1)).reshape(-1, n, n * batch_size)
    with threadpool_limits(1, "blas"):
        _advance_batches(batches, distances, steps)
    return np.moveaxis(batches.reshape(-1, n, n, batch_size), -1, 1).reshape(-1, n, n)[:restart_count]
