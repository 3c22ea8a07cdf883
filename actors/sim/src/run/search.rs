//! Finding a seed that fails, and the few faults that make it fail.

use std::mem::discriminant;

use super::{Failure, Mode, Run, Verdict, execute};
use crate::{Seed, Sim};

/// The most runs that one shrink may take.
const SHRINK_RUNS: usize = 200;

/// Runs the seeds in turn, and gives the first run that fails, [shrunk](shrink).
///
/// # Panics
/// If called from within a tokio runtime.
pub fn search<V: Verdict>(
    seeds: impl IntoIterator<Item = u64>,
    test: impl AsyncFn(Sim) -> V,
) -> Option<Run> {
    let mut runs = seeds.into_iter().map(|seed| execute(seed.into(), Mode::Quiet, &test));
    let failed = runs.find(|run| run.outcome.is_err())?;
    Some(shrink(failed, &test))
}

/// Removes chaos faults from a failed run for as long as it fails in the same way, and gives the
/// smallest such run. A run that passed comes back as it is.
///
/// # Panics
/// If called from within a tokio runtime.
pub fn shrink<V: Verdict>(mut best: Run, test: impl AsyncFn(Sim) -> V) -> Run {
    let Err(original) = best.outcome.clone() else { return best };
    // Try without all faults, then without each half, and so on down to each single fault.
    let (mut chunk, mut start, mut shrank) = (best.faults.len(), 0, false);
    for _ in 0..SHRINK_RUNS {
        if start >= best.faults.len() {
            if best.faults.is_empty() || chunk == 1 && !shrank {
                break;
            }
            (chunk, start, shrank) = (chunk.div_ceil(2), 0, false);
        }
        let mut faults = best.faults.clone();
        faults.drain(start..(start + chunk).min(faults.len()));
        let seed = Seed { number: best.seed.number, faults: Some(faults) };
        let attempt = execute(seed, Mode::Quiet, &test);
        match &attempt.outcome {
            Err(failure) if failure.resembles(&original) => (best, shrank) = (attempt, true),
            _ => start += chunk,
        }
    }
    best
}

impl Failure {
    /// Whether two failures are of one kind and, if they are panics, come from one line. A check
    /// that chaos did strike also fails without faults, and must not pass for the real failure.
    fn resembles(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Panic { place: a, .. }, Self::Panic { place: b, .. }) => a == b,
            _ => discriminant(self) == discriminant(other),
        }
    }
}
