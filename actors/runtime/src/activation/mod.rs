//! Where grains live on one node: their slots, turns and life cycle.

mod catalog;
mod collector;
mod control;
mod lifecycle;
#[cfg(all(test, grainery_loom))]
mod loom_models;
mod slot;
mod turns;

pub(crate) use catalog::{Code, Kind, SHARDS};
pub(crate) use collector::{Budget, close_all, collect};
pub(crate) use control::{Deactivate, Wake, move_to};
pub(crate) use lifecycle::Life;
pub(crate) use slot::{Launch, Slot, State};
pub(crate) use turns::Queued;

pub(crate) type Lent = turns::Lent<crate::grain::Instance>;
type Step = turns::Step<crate::call::Job, crate::grain::Instance>;
