//! Notices two sites that push under one id.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::{Push, ReplicationError, ReplicationOptions, Result};

/// A site that loses its disk changes its identity once, and a late push can change it back and
/// forth. Only two live sites go on taking turns.
const TURNS_THAT_PROVE_A_TWIN: u32 = 5;

/// Who has lately pushed each tree under each site id.
#[derive(Debug, Default)]
pub(crate) struct Claims(BTreeMap<(String, String), Claim>);

#[derive(Debug)]
struct Claim {
    identity: u64,
    previous: u64,
    turns: u32,
    changed_at: Instant,
}

impl Claims {
    pub(crate) fn check(
        &mut self,
        push: &Push,
        options: &ReplicationOptions,
        now: Instant,
    ) -> Result<()> {
        let Push { route, identity, .. } = push;
        let first = Claim { identity: *identity, previous: *identity, turns: 0, changed_at: now };
        let claim = self.0.entry((route.tree.clone(), route.from.clone())).or_insert(first);
        let longest_silence = 3 * options.heartbeat_interval.max(options.ship_backoff_max);
        if now - claim.changed_at > longest_silence {
            claim.turns = 0;
        }
        if claim.identity != *identity {
            let turns = if claim.previous == *identity { claim.turns.saturating_add(1) } else { 1 };
            *claim =
                Claim { identity: *identity, previous: claim.identity, turns, changed_at: now };
        }
        match claim.turns < TURNS_THAT_PROVE_A_TWIN {
            true => Ok(()),
            false => Err(ReplicationError::DuplicateSite(route.from.clone())),
        }
    }
}
