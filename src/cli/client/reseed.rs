//! `grainery reseed`.

use std::time::Duration;

use grainery::{
    grpc::{ClientError, Connection, proto::TreeStatus, tonic::Code},
    replication::Phase,
};
use tokio::time::{Instant, sleep};

use crate::cli::{
    Outcome, Result,
    error::fail,
    output::{self, Unit, counted, printable, roughly, say},
};

const POLL: Duration = Duration::from_millis(100);
/// A bootstrap outlives its silo, so the wait outlasts a restart.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Reseed {
    /// The tree's name
    tree: String,
    /// The site to take the snapshot from
    #[arg(long, value_name = "SITE")]
    from: String,
    /// Go ahead even if the tree was re-seeded a moment ago
    #[arg(long)]
    force: bool,
    /// Show progress, and exit 0 only once the tree is LiveIncremental
    #[arg(long)]
    wait: bool,
}

impl Reseed {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let (began, Self { tree, from, .. }) = (Instant::now(), &self);
        let decision = site.tree(tree).reseed(from, self.force, false).await?;
        if !decision.triggered && self.status(site).await?.source.as_ref() != Some(from) {
            let wait = Duration::from_millis(decision.retry_after_ms.unwrap_or_default());
            fail!(
                "`{tree}` was re-seeded from site `{from}` too recently; try again in {}, or pass \
                 --force",
                roughly(wait)
            );
        }
        if !self.wait {
            say(format_args!(
                "Re-seeding `{tree}` from site `{from}`; `status` shows its progress."
            ))?;
            return Ok(Outcome::Success);
        }
        let (rows, took) = (counted(self.follow(site).await?, "row"), roughly(began.elapsed()));
        say(format_args!("`{tree}` is LiveIncremental: {rows} from site `{from}` in {took}."))?;
        Ok(Outcome::Success)
    }

    /// Gives the number of rows that were seeded.
    async fn follow(&self, site: &Connection) -> Result<u64> {
        let bar = output::progress("Re-seeding", Unit::Rows, None);
        loop {
            let status = self.status(site).await?;
            let is_in = |phase: Phase| status.phase == phase.to_string();
            if is_in(Phase::LiveIncremental) {
                return Ok(status.seeded_rows);
            } else if status.source.is_none() {
                fail!("the re-seed failed: {}", printable(status.error()));
            }
            output::advance(&bar, Unit::Rows, status.seeded_rows, status.expected_rows);
            if is_in(Phase::IncrementalHandoff) {
                output::keep_waiting(&bar, "Merging the snapshot into the tree");
            }
            sleep(POLL).await;
        }
    }

    async fn status(&self, site: &Connection) -> Result<TreeStatus> {
        let began = Instant::now();
        loop {
            match site.status(Some(&self.tree)).await {
                Err(
                    ClientError::Unreachable(_)
                    | ClientError::Interrupted(_)
                    | ClientError::Failed {
                        code: Code::Unavailable | Code::DeadlineExceeded, ..
                    },
                ) if began.elapsed() < PATIENCE => sleep(POLL).await,
                status => return Ok(status?.trees.pop().unwrap_or_default()),
            }
        }
    }
}
