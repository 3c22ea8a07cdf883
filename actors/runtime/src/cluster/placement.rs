//! Which silo gets a grain that is active nowhere.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering},
};

use super::view::View;
use crate::{GrainId, activation::Slot, transport::NodeId};

/// Where a grain type's new activations go. An active grain stays where it is.
#[derive(Clone, Debug)]
pub enum Placement {
    /// By a hash of type and key. It needs no directory entry and the fewest messages.
    Hash,
    /// On any silo.
    Random,
    /// On the first caller's silo, or by hash if the caller hosts no such grains.
    PreferLocal,
    /// On the silo with the fewest activations.
    LeastLoaded,
    /// Up to this many activations on each caller's silo, for grains that keep no state.
    StatelessWorker(u16),
    /// As a strategy of your own decides.
    Custom(Arc<dyn PlacementStrategy>),
}

/// Chooses a silo for a new activation.
pub trait PlacementStrategy: fmt::Debug + Send + Sync + 'static {
    /// Picks one of `candidates`, of which there is at least one. `None` places it by hash, and so
    /// does a panic.
    fn choose<'a>(&self, grain: &GrainId, candidates: &'a [Candidate]) -> Option<&'a Candidate>;
}

/// A silo that can host a grain.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The silo.
    pub id: NodeId,
    /// Whether the caller is on it.
    pub is_local: bool,
    /// Its activations at the last probe, plus those that this node has placed there since.
    pub activations: usize,
}

impl Placement {
    /// Whether the directory keeps the grain to one activation.
    pub(crate) fn is_registered(&self) -> bool {
        !matches!(self, Self::StatelessWorker(_))
    }

    pub(super) fn choose(&self, slot: &Slot, view: &View, home: &NodeId) -> NodeId {
        let node = slot.node();
        let candidate = |id: &NodeId| {
            let is_local = *id == node.id;
            let activations = match is_local {
                true => node.budget.activations(),
                false => node.peers.get(node, id).activations.load(Ordering::Relaxed),
            };
            Candidate { id: id.clone(), is_local, activations }
        };
        let candidates: Vec<_> = view.hosts(&slot.kind.name).map(candidate).collect();
        let chosen = match self {
            Self::Hash | Self::StatelessWorker(_) => None,
            Self::Random => candidates.get(node.random() as usize % candidates.len()),
            Self::PreferLocal => candidates.iter().find(|silo| silo.is_local),
            Self::LeastLoaded => candidates.iter().min_by_key(|silo| silo.activations),
            Self::Custom(strategy) => {
                // Unwinding from here would leave the slot starting for ever.
                let choose = AssertUnwindSafe(|| strategy.choose(&slot.id(), &candidates));
                catch_unwind(choose).unwrap_or_else(|_| {
                    tracing::error!(grain = %slot.id(), "a placement strategy panicked");
                    None
                })
            }
        };
        let chosen = chosen.map_or(home, |silo| &silo.id);
        if *chosen != node.id {
            node.peers.get(node, chosen).activations.fetch_add(1, Ordering::Relaxed);
        }
        chosen.clone()
    }
}
