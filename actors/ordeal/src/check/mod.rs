//! The checkers. They use the trees' decoders to read records, and none of the trees' rules.

pub(crate) mod activations;
mod atomicity;
mod chronicle;
mod counters;
mod deletes;
mod durability;
mod errors;
pub(crate) mod limits;
mod linearizability;
mod marks;
mod model;
mod order;

use self::chronicle::Chronicle;
use crate::{coverage::Coverage, evidence::Sighting, scenario::Scenario};

/// A property that did not hold, and how.
pub(crate) type Verdict<T = ()> = Result<T, String>;

/// Ends a checker with a violation unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($how:tt)+) => {
        if !$condition {
            return Err(format!($($how)+));
        }
    };
}
pub(crate) use ensure;

type Checker = fn(&Chronicle<'_>) -> Verdict;

/// The narrower ones come first, since their names say more about a fault.
const CHECKERS: [(&str, Checker); 8] = [
    ("cursors and high-water marks", marks::check),
    ("no acknowledged write lost", durability::check),
    ("no deleted key back", deletes::check),
    ("counters exact", counters::check),
    ("each key linearizable", linearizability::check),
    ("atomic writes whole", atomicity::check),
    ("within limits", limits::check),
    ("no false alarms", errors::check),
];

/// Judges a run's evidence, tree by tree, and adds the rare paths that it shows.
pub(crate) fn judge(
    scenario: &Scenario,
    sightings: &[Sighting],
    coverage: &mut Coverage,
) -> Verdict {
    for tree in 0..scenario.trees.len() {
        let chronicle = order::compile(scenario, tree, sightings, coverage);
        let mut chronicle = chronicle.map_err(|how| format!("[records in causal order] {how}"))?;
        linearizability::expose(&mut chronicle);
        for (property, check) in CHECKERS {
            check(&chronicle).map_err(|how| format!("[{property}] {how}"))?;
        }
        chronicle.count_paths(coverage);
    }
    Ok(())
}
