//! The fault simulation behind `grainery sim`.
//!
//! A seed picks a scenario, and runs a workload on it under faults. Meanwhile taps on each site's
//! disk and links gather evidence. Then everything is healed, the sites must converge, and the
//! checkers judge the evidence against a model that shares no logic with the trees.
//!
//! Use [`Trial`] for one seed and [`Sweep`] for many.

mod aftermath;
mod check;
mod coverage;
mod evidence;
mod faults;
mod scenario;
mod sweep;
mod trial;
mod workload;
mod world;

pub use coverage::Coverage;
pub use sweep::{BadSeeds, Seeds, Summary, Sweep};
pub use trial::Trial;
