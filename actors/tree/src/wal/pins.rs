//! The snapshots that scans and exports are reading.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use grainery::Fault;
use grainery_model::{Export, ExportId, Ledger};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::view::View;
use crate::{Result, TreeError, snapshot::Snapshot};

const MOST_PINS: usize = 16_384;
const MOST_LEASES: usize = 64;

/// A snapshot, and the ledger as it was there.
#[derive(Clone)]
pub(super) struct Pinned {
    pub view: View,
    pub ledger: Arc<Ledger>,
}

struct Pin {
    snapshot: Snapshot,
    /// Absent when it has to be rebuilt from the log.
    held: Option<Pinned>,
    used: Instant,
    /// How long it had been idle by then, under earlier activations.
    idle_before: Duration,
}

impl Pin {
    fn idle(&self) -> Duration {
        self.idle_before.saturating_add(self.used.elapsed())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedPin {
    snapshot: Snapshot,
    idle: Duration,
}

/// An open export.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub export: Export,
    pub snapshot: Snapshot,
    /// How many prepares were open at its cut.
    pub prepares: u64,
}

#[derive(Default)]
pub(super) struct Pins {
    /// By position, then by reader.
    pins: BTreeMap<(u64, u64), Pin>,
    pub leases: BTreeMap<ExportId, Lease>,
    /// The position that a checkpoint is being made at.
    pub folding: Option<u64>,
    /// Whether the state row lists any pin.
    pub any_saved: bool,
}

fn key(snapshot: Snapshot) -> (u64, u64) {
    (snapshot.position, snapshot.pin)
}

impl Pins {
    pub fn restore(pins: Vec<SavedPin>, leases: Vec<Lease>) -> Self {
        let restore = |SavedPin { snapshot, idle }| {
            (key(snapshot), Pin { snapshot, held: None, used: Instant::now(), idle_before: idle })
        };
        Self {
            any_saved: !pins.is_empty(),
            pins: pins.into_iter().map(restore).collect(),
            leases: leases.into_iter().map(|lease| (lease.export.id, lease)).collect(),
            folding: None,
        }
    }

    pub fn save(&mut self) -> Vec<SavedPin> {
        self.any_saved = !self.is_empty();
        self.pins
            .values()
            .map(|pin| SavedPin { snapshot: pin.snapshot, idle: pin.idle() })
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.pins.is_empty()
    }

    /// Keeps a snapshot from now on.
    pub fn insert(&mut self, snapshot: Snapshot, held: Pinned) -> Result<()> {
        if self.pins.len() >= MOST_PINS {
            return Err(TreeError::Unavailable(Fault::Overloaded));
        }
        let pin =
            Pin { snapshot, held: Some(held), used: Instant::now(), idle_before: Duration::ZERO };
        self.pins.insert(key(snapshot), pin);
        Ok(())
    }

    /// Adds a lease on a pinned snapshot, in place of the idlest if there are too many.
    pub fn lease(&mut self, lease: Lease) {
        if self.leases.len() >= MOST_LEASES {
            let idle = |snapshot: &Snapshot| self.pins.get(&key(*snapshot)).map(Pin::idle);
            let idlest = self.leases.values().map(|lease| lease.snapshot).max_by_key(idle);
            idlest.into_iter().for_each(|snapshot| self.remove(snapshot));
        }
        self.leases.insert(lease.export.id, lease);
    }

    /// Renews the pin, and returns what it holds in memory.
    pub fn touch(&mut self, snapshot: Snapshot) -> Option<Pinned> {
        let pin = self.pins.get_mut(&key(snapshot))?;
        (pin.used, pin.idle_before) = (Instant::now(), Duration::ZERO);
        pin.held.clone()
    }

    pub fn remove(&mut self, snapshot: Snapshot) {
        self.pins.remove(&key(snapshot));
        self.leases.remove(&ExportId(snapshot.pin));
    }

    /// Drops those that have been idle this long, and returns whether there were any.
    pub fn lapse(&mut self, timeout: Duration) -> bool {
        let idle = self.pins.values().filter(|pin| pin.idle() >= timeout);
        let lapsed: Vec<_> = idle.map(|pin| pin.snapshot).collect();
        lapsed.iter().for_each(|snapshot| self.remove(*snapshot));
        !lapsed.is_empty()
    }

    /// Whether something reads at a position from `from` up to, but not including, `to`.
    pub fn within(&self, from: u64, to: u64) -> bool {
        self.folding.is_some_and(|position| (from..to).contains(&position))
            || self.pins.range((from, 0)..(to, 0)).next().is_some()
    }

    pub fn uses(&self, checkpoint: u64) -> bool {
        self.pins.values().any(|pin| pin.snapshot.checkpoint == checkpoint)
    }

    /// Lets go of the oldest snapshots' changes, beyond `budget` bytes of them.
    pub fn shed(&mut self, budget: usize) {
        let (mut weight, mut counted) = (0, Vec::new());
        for pin in self.pins.values_mut().rev() {
            let Some(Pinned { view, .. }) = &pin.held else { continue };
            if !counted.iter().any(|changes| Arc::ptr_eq(changes, &view.changes)) {
                let own = view.changes.read().weight;
                if weight > 0 && weight + own > budget {
                    pin.held = None;
                    continue;
                }
                weight += own;
                counted.push(view.changes.clone());
            }
        }
    }
}
