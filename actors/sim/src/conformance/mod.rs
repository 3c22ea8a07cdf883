//! Checks that a [`Storage`] provider behaves as the runtime needs.
//!
//! Give each suite a throwaway store. They run on real time, and the races in them are keenest on
//! a multi-threaded runtime.
//!
//! ```
//! use std::sync::Arc;
//!
//! use grainery_runtime::storage::Memory;
//! use grainery_sim::conformance;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), conformance::Violation> {
//! conformance::storage(Arc::new(Memory::default())).await?;
//! conformance::reminders(Arc::new(Memory::default())).await?;
//! # Ok(()) }
//! ```

mod races;
mod reminders;
mod rows;

use std::{fmt, sync::Arc, time::Duration};

use grainery_runtime::storage::Storage;

use self::rows::Rows;

/// A provider that takes longer than this over one rule is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(120);

/// The first rule that a provider broke.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the provider breaks the rule `{rule}`: {detail}")]
pub struct Violation {
    /// The rule's name.
    pub rule: &'static str,
    /// What was seen.
    pub detail: String,
}

/// Checks each rule in turn, on what `subject` makes of the rule's name.
macro_rules! rules {
    ($subject:expr; $($module:ident::$rule:ident,)*) => {$(
        check(stringify!($rule), $module::$rule(($subject)(stringify!($rule)))).await?;
    )*};
}

/// Checks reads, scans, conditional and atomic commits, size limits, and concurrent use.
pub async fn storage(storage: Arc<dyn Storage>) -> Result<(), Violation> {
    rules! {
        |name| Rows::new(storage.clone(), name);
        rows::rows_read_back_as_written,
        rows::the_last_write_of_a_key_wins,
        rows::checks_guard_the_whole_batch,
        rows::scans_are_ordered_and_bounded,
        rows::values_of_every_size_fit,
        rows::oversized_batches_are_refused,
        races::abandoned_commits_are_atomic,
        races::one_racing_creator_wins,
        races::no_update_is_lost,
        races::checks_on_unwritten_rows_hold,
        races::reads_are_whole_and_fresh,
    }
    Ok(())
}

/// Starts, kills and restarts a silo on the provider, and checks that its reminders are kept,
/// replaced, removed and fired.
pub async fn reminders(storage: Arc<dyn Storage>) -> Result<(), Violation> {
    rules! {
        |_| storage.clone();
        reminders::reminders_belong_to_one_grain,
        reminders::every_reminder_outlives_a_crash,
        reminders::only_the_latest_schedule_holds,
    }
    Ok(())
}

/// Checks that acknowledged commits outlive the provider. `open` is called twice for the same
/// store, and the first provider is dropped in between. Power cuts need a test of their own.
pub async fn reopening<S: Storage>(open: impl AsyncFn() -> S) -> Result<(), Violation> {
    let name = "commits_outlive_the_provider";
    check(
        name,
        rows::commits_outlive_the_provider(async || Rows::new(Arc::new(open().await), name)),
    )
    .await
}

/// What was seen instead of the expected behaviour.
struct Broken(String);

impl<E: std::error::Error> From<E> for Broken {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

type Verdict<T = ()> = Result<T, Broken>;

async fn check(rule: &'static str, run: impl Future<Output = Verdict>) -> Result<(), Violation> {
    let verdict = tokio::time::timeout(PATIENCE, run).await.unwrap_or_else(|late| Err(late.into()));
    verdict.map_err(|Broken(detail)| Violation { rule, detail })
}

fn require(holds: bool, otherwise: impl fmt::Display) -> Verdict {
    if holds { Ok(()) } else { Err(Broken(otherwise.to_string())) }
}
