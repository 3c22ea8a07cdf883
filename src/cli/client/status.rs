//! `grainery status`, for people and for scripts.

use std::{
    io::{self, IsTerminal},
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use grainery::{
    grpc::{
        ClientError, Connection,
        proto::{PeerStatus, SiteStatus, TreeStatus},
        tonic::Code,
    },
    replication::Refusal,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::cli::{
    Outcome, Result,
    output::{self, counted, note, printable, roughly, say},
};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Status {
    /// Only this tree
    tree: Option<String>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print it again every second, until interrupted
    #[arg(long)]
    watch: bool,
}

impl Status {
    pub async fn run(self, site: &Connection) -> Result<Outcome> {
        let redraws = self.watch && !self.json && io::stdout().is_terminal();
        let clear = if redraws { CLEAR_SCREEN } else { "" };
        loop {
            match site.status(self.tree.as_deref()).await {
                Ok(status) if self.json => say(site_json(&status))?,
                Ok(status) => say(format_args!("{clear}{}", site_text(&status)))?,
                Err(
                    error @ ClientError::Failed {
                        code: Code::Unauthenticated | Code::NotFound, ..
                    },
                ) => {
                    return Err(error.into());
                }
                Err(error) if self.watch => {
                    note(format_args!("{clear}{}", printable(&error.to_string())))
                }
                Err(error) => return Err(error.into()),
            }
            if !self.watch {
                return Ok(Outcome::Success);
            }
            sleep(REFRESH).await;
        }
    }
}

fn site_text(site: &SiteStatus) -> String {
    let mut lines = vec![match &*site.silos {
        [_] => format!("site {}", site.site),
        silos => format!("site {}, on {} silos: {}", site.site, silos.len(), silos.join(", ")),
    }];
    for tree in &site.trees {
        lines.extend([String::new(), format!("{} ({}): {}", tree.tree, tree.mode, verdict(tree))]);
        lines.extend(details(tree).iter().map(|(label, text)| format!("  {label:<11} {text}")));
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

fn verdict(tree: &TreeStatus) -> &'static str {
    let is_seeding = |problem: &str| problem == Refusal::Bootstrapping.to_string();
    let mut problems = tree.peers.iter().filter_map(|peer| peer.problem.as_deref());
    let is_level = |peer: &PeerStatus| {
        (peer.lag, peer.behind) == (0, 0) && peer.last_ack_ms.is_some() && peer.problem.is_none()
    };
    if is_unreadable(tree) {
        "unavailable"
    } else if !tree.replicated {
        "local to this site"
    } else if tree.source.is_some() {
        "bootstrapping"
    } else if !tree.dead_letters.is_empty() || !problems.all(is_seeding) {
        "held up"
    } else if tree.peers.iter().all(is_level) {
        "in sync"
    } else {
        "catching up"
    }
}

fn is_unreadable(tree: &TreeStatus) -> bool {
    tree.wal_state.is_empty()
}

fn details(tree: &TreeStatus) -> Vec<(String, String)> {
    if is_unreadable(tree) {
        return vec![("failure".into(), tree.error().into())];
    }
    let mut rows = Vec::new();
    let mut row = |label: &str, text: String| rows.push((label.to_owned(), text));
    if let Some(cause) = &tree.cause {
        row("phase", phase(tree));
        row("cause", cause.clone());
    } else if tree.replicated {
        row("phase", format!("{}, with no bootstrap needed so far", tree.phase));
    }
    if let Some(error) = &tree.error {
        row("failure", error.clone());
    }
    let (log, leaves) = (ByteSize(tree.wal_bytes), ByteSize(tree.leaf_bytes));
    row(
        "storage",
        format!("{leaves} in leaves, {log} in the WAL, which is {}", tree.wal_state.to_lowercase()),
    );
    for peer in &tree.peers {
        row(&format!("peer {}", peer.site), lag(peer));
        if let Some(hints) = hints(peer) {
            row("  hints", hints);
        }
        if let Some(problem) = &peer.problem {
            row("  problem", problem.clone());
        }
    }
    tree.dead_letters.iter().for_each(|letter| row("dead letter", letter.clone()));
    rows
}

fn phase(tree: &TreeStatus) -> String {
    let TreeStatus { phase, seeded_rows, expected_rows, .. } = tree;
    let bytes = ByteSize(tree.seeded_bytes);
    match (&tree.source, (100 * seeded_rows).checked_div(*expected_rows.max(seeded_rows))) {
        (Some(_), Some(percent)) => {
            format!("{phase}, {percent}%: {seeded_rows} of about {expected_rows} rows, {bytes}")
        }
        (None, _) if tree.error.is_none() => {
            format!("{phase}, after seeding {} ({bytes})", counted(*seeded_rows, "row"))
        }
        _ => phase.clone(),
    }
}

fn lag(peer: &PeerStatus) -> String {
    let heard = peer.last_ack_ms.map_or("not heard from".into(), |ms| {
        let now = output::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        format!("heard from {} ago", roughly(now.saturating_sub(Duration::from_millis(ms))))
    });
    format!("lag {} to send, {} to receive; {heard}", peer.lag, peer.behind)
}

fn hints(peer: &PeerStatus) -> Option<String> {
    let batch = peer.suggested_batch_size.map(|size| format!("batches of at most {size}"));
    let pause = peer.pause_for_ms.map(|ms| format!("a pause of {ms} ms"));
    [batch, pause].into_iter().flatten().reduce(|batch, pause| format!("{batch}, {pause}"))
}

/// Has the fields of the message under their own names.
macro_rules! object {
    ($message:expr; $($field:ident)*; $($name:literal: $value:expr)?) => {{
        let mut object = json!({ $($name: $value)? });
        $(object[stringify!($field)] = json!($message.$field);)*
        object
    }};
}

fn site_json(site: &SiteStatus) -> Value {
    object!(site; site silos; "trees": Vec::from_iter(site.trees.iter().map(tree_json)))
}

fn tree_json(tree: &TreeStatus) -> Value {
    object!(
        tree;
        tree mode replicated converged phase source cause error seeded_rows seeded_bytes
        expected_rows expected_bytes wal_bytes wal_state leaf_bytes dead_letters;
        "peers": Vec::from_iter(tree.peers.iter().map(peer_json))
    )
}

fn peer_json(peer: &PeerStatus) -> Value {
    object!(
        peer;
        site lag behind in_flight batch_size suggested_batch_size pause_for_ms last_ack_ms problem;
    )
}
