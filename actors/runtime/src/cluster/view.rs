//! The membership table: which silos exist, and which of them is each grain's home.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::transport::NodeId;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct View {
    /// Goes up when a member comes, goes or changes status, but not for a vote.
    pub version: u64,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: NodeId,
    pub status: Status,
    pub kinds: Vec<String>,
    pub lease: Duration,
    /// The silos that have voted it dead.
    pub accusers: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Status {
    Active,
    /// Still serves its activations, but gets no new ones.
    Leaving,
    /// May still be serving until its lease runs out, after which it is removed.
    Dead,
}

impl View {
    pub fn member(&self, id: &NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == *id)
    }

    pub fn member_mut(&mut self, id: &NodeId) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.id == *id)
    }

    pub fn remove(&mut self, id: &NodeId) {
        self.members.retain(|member| member.id != *id);
    }

    pub fn status(&self, id: &NodeId) -> Option<Status> {
        self.member(id).map(|member| member.status)
    }

    pub fn is_alive(&self, id: &NodeId) -> bool {
        self.status(id).is_some_and(|status| status != Status::Dead)
    }

    pub fn alive(&self) -> impl Iterator<Item = &NodeId> {
        self.members.iter().filter(|member| member.status != Status::Dead).map(|member| &member.id)
    }

    pub fn active(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.status == Status::Active)
    }

    /// The silos on which a grain of this type can be activated.
    pub fn hosts(&self, kind: &str) -> impl Iterator<Item = &NodeId> {
        let hosts = self.active().filter(move |member| member.kinds.iter().any(|own| own == kind));
        hosts.map(|member| &member.id)
    }

    pub fn can_host(&self, id: &NodeId, kind: &str) -> bool {
        self.hosts(kind).any(|host| host == id)
    }

    /// The silo that keeps this grain's directory entry. Rendezvous hashing moves few grains when
    /// the members change, and none when a silo restarts at its address.
    pub fn home(&self, kind: &str, key: &str) -> Option<&NodeId> {
        let grain = xxh3_64_with_seed(key.as_bytes(), xxh3_64(kind.as_bytes()));
        self.hosts(kind).max_by_key(|host| xxh3_64_with_seed(host.address.as_bytes(), grain))
    }

    pub fn has_same_roster(&self, other: &Self) -> bool {
        let roster = |member: &Member| (member.id.clone(), member.status);
        self.members.iter().map(roster).eq(other.members.iter().map(roster))
    }

    /// Records a vote, and declares the suspect dead if there are enough or this one is `decisive`.
    pub fn accuse(&mut self, suspect: &NodeId, voter: &NodeId, votes: usize, decisive: bool) {
        let others: Vec<_> = self.alive().filter(|id| *id != suspect).cloned().collect();
        let Some(member) = self.member_mut(suspect).filter(|_| others.contains(voter)) else {
            return;
        };
        member.accusers.retain(|accuser| others.contains(accuser));
        if !member.accusers.contains(voter) {
            member.accusers.push(voter.clone());
        }
        if decisive || member.accusers.len() >= votes.min(others.len()) {
            member.status = Status::Dead;
        }
    }
}
