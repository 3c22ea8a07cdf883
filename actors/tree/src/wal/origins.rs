//! Which origin each tree writes as on this silo.

use std::{collections::BTreeMap, sync::Arc};

use grainery_model::{Origin, Vector};
use parking_lot::Mutex;

/// An origin lasts no longer than the silo that drew it, and is kept only in its memory. So storage
/// that is put back from a copy can never lead to a sequence number being used twice.
#[derive(Clone, Default)]
pub(crate) struct Origins(Arc<Mutex<BTreeMap<String, (Origin, u64)>>>);

impl Origins {
    /// The origin that the tree last had here, unless storage has since lost some of its records.
    pub(super) fn resume(&self, tree: &str, stored: &Vector) -> Option<Origin> {
        let (origin, written) = *self.0.lock().get(tree)?;
        (stored.get(origin) >= written).then_some(origin)
    }

    /// Notes how far the origin has come, before any of that can be shipped.
    pub(super) fn note(&self, tree: &str, origin: Origin, written: u64) {
        let mut origins = self.0.lock();
        match origins.get_mut(tree) {
            Some(noted) => *noted = (origin, written),
            None => drop(origins.insert(tree.into(), (origin, written))),
        }
    }
}
