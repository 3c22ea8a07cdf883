//! Nothing damages a disk in these runs and every request is valid, so no answer may say otherwise.

use grainery_tree::TreeError;

use super::{Verdict, chronicle::Chronicle, ensure};
use crate::evidence::Fact;

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    for sighting in &chronicle.sightings {
        match &sighting.fact {
            // A stale second activation finds that its rival has deleted pages.
            Fact::Failed(TreeError::Format(_)) if chronicle.is_ever_forked(sighting.place.site) => {
            }
            // A restore finds that chunks which it had staged went with the disk.
            Fact::Failed(TreeError::Incomplete) if chronicle.is_rewound_during(sighting) => {}
            Fact::Failed(error) => ensure!(can_come_of_a_fault(error), "\"{error}\", {sighting}"),
            Fact::Differed { peer } => {
                return Err(format!(
                    "site {peer} holds the same records but other rows, {sighting}"
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

fn can_come_of_a_fault(error: &TreeError) -> bool {
    use TreeError::*;
    error.is_transient() || matches!(error, Unavailable(_) | MaybeWritten(_) | Aborted | ExportGone)
}
