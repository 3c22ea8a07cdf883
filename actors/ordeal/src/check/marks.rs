//! Cursors and high-water marks never go back, and never run ahead of a disk.

use std::collections::BTreeMap;

use super::{Verdict, chronicle::Chronicle, ensure};
use crate::evidence::Fact;

pub(super) fn check(chronicle: &Chronicle<'_>) -> Verdict {
    let mut staged = BTreeMap::new();
    for sighting in &chronicle.sightings {
        let site = sighting.place.site;
        match &sighting.fact {
            Fact::Claimed(marks) => {
                let held = chronicle.held_during(sighting);
                let (first, last) = (held[0], held[held.len() - 1]);
                let is_fresh = held.iter().any(|held| marks.include(held));
                ensure!(is_fresh, "the marks went back from {first:?} to {marks:?}, {sighting}");
                let is_durable = held.iter().any(|held| held.include(marks));
                ensure!(is_durable, "{marks:?} were claimed with {last:?} on disk, {sighting}");
            }
            Fact::Cursor { peer, marks } => {
                let ever_held =
                    &chronicle.states[*peer][..=chronicle.state_at(*peer, sighting.ended.tick)];
                let was_held = ever_held.iter().rev().any(|(_, held)| held.include(marks));
                ensure!(
                    was_held || chronicle.is_ever_rewound(*peer),
                    "the cursor {marks:?} is ahead of its peer, {sighting}"
                );
            }
            Fact::Pushed { records, .. } => {
                let held = chronicle.held_during(sighting);
                let is_durable = records
                    .iter()
                    .all(|sent| sent.last_seq() <= held[held.len() - 1].of(sent.origin));
                ensure!(is_durable, "records were shipped before they were stored, {sighting}");
            }
            Fact::Staged { export, rows } => {
                let before = staged.insert((site, *export), *rows).unwrap_or(0);
                ensure!(
                    before <= *rows,
                    "a drain went back from row {before} to {rows}, {sighting}"
                );
            }
            Fact::Rewound { .. } => staged.retain(|(stager, _), _| *stager != site),
            _ => {}
        }
    }
    Ok(())
}
