//! Nothing damages a disk in these runs and every request is valid, so no answer may say otherwise.

use grainery_tree::TreeError;

use super::{Verdict, chronicle::Chronicle, ensure};
use crate::evidence::Fact;

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    for sighting in &chronicle.sightings {
        match &sighting.fact {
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
