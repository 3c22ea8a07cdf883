//! What makes silos one cluster: membership, failure detection, the directory and their messages.

mod census;
mod detector;
mod directory;
mod inbox;
mod membership;
mod peer;
mod placement;
mod resequencer;
mod view;
mod wire;

pub(crate) use directory::{Directory, Place, Route, locate, release};
pub(crate) use inbox::Mailroom;
pub(crate) use membership::Membership;
pub(crate) use peer::{Peer, Peers, Silence};
pub use placement::{Candidate, Placement, PlacementStrategy};
pub(crate) use view::Status;
pub(crate) use wire::{Request, Response};
