//! `grainery verify`.

use grainery::grpc::{
    Connection, RemoteTree,
    proto::{Range, Verification},
};

use crate::cli::{
    Outcome, Result,
    output::{self, counted, note, quoted, say},
};

#[derive(clap::Args)]
pub struct Verify {
    /// The tree's name
    tree: String,
    /// The site to compare with
    #[arg(long, value_name = "SITE")]
    with: String,
    /// Replace this site's differing ranges with that site's, then compare again
    #[arg(long)]
    repair: bool,
}

impl Verify {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let (tree, Self { tree: name, with: peer, .. }) = (site.tree(&self.tree), &self);
        let mut found = self.compare(&tree).await?;
        if self.repair && !found.differing.is_empty() {
            let ranges = counted(found.differing.len() as u64, "range");
            let spinner = output::spinner("Repairing");
            tree.repair(peer, found.differing).await?;
            drop(spinner);
            say(format_args!("Fetched {ranges} from site `{peer}`."))?;
            found = self.compare(&tree).await?;
        }
        if found.differing.is_empty() {
            let rows = counted(found.rows, "row");
            say(format_args!("`{name}` is the same here and at site `{peer}` ({rows})."))?;
            return Ok(Outcome::Success);
        }
        let ranges = counted(found.differing.len() as u64, "range");
        say(format_args!("`{name}` differs from site `{peer}` in {ranges}."))?;
        note(match found.conclusive {
            true => "Both sites have applied the same writes. Use --repair at the damaged one.",
            false => "The sites have not yet applied the same writes; `status` shows the lag.",
        });
        Ok(Outcome::Negative)
    }

    /// Lists the ranges that differ.
    async fn compare(&self, tree: &RemoteTree) -> Result<Verification> {
        let spinner = output::spinner("Comparing");
        let found = tree.verify(&self.with).await?;
        drop(spinner);
        for Range { from, to } in &found.differing {
            let from = if from.is_empty() { "the start".into() } else { quoted(from) };
            say(format_args!(
                "differs from {from} up to {}",
                to.as_deref().map_or("the end".into(), quoted)
            ))?;
        }
        Ok(found)
    }
}
