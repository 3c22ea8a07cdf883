use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::*;

#[derive(Clone, Copy, Debug)]
pub enum Mood {
    Hint(Hints),
    Fail,
    Panic,
    Hang,
}

#[derive(Clone, Debug)]
pub struct Asked {
    pub tree: String,
    pub origin: String,
    pub entry_count: usize,
    pub apply_duration: Duration,
}

/// A policy that does as the test says, and remembers what it was asked.
#[derive(Clone)]
pub struct ScriptedPolicy(Arc<Mutex<(Mood, Vec<Asked>)>>);

impl Default for ScriptedPolicy {
    fn default() -> Self {
        Self(Arc::new(Mutex::new((Mood::Hint(Hints::NONE), Vec::new()))))
    }
}

impl ScriptedPolicy {
    pub fn at(
        &self,
        site: &'static str,
    ) -> impl Fn(&str, ReplicationBuilder) -> ReplicationBuilder + use<> {
        let policy = self.clone();
        move |name, builder| {
            if name == site { builder.flow_policy(policy.clone()) } else { builder }
        }
    }

    pub fn set(&self, mood: Mood) {
        self.0.lock().0 = mood;
    }

    pub fn hint(&self, suggested_batch_size: Option<i32>, pause_for_ms: Option<i32>) {
        self.set(Mood::Hint(Hints { suggested_batch_size, pause_for_ms }));
    }

    pub fn take_asked(&self) -> Vec<Asked> {
        std::mem::take(&mut self.0.lock().1)
    }
}

#[async_trait]
impl FlowControlPolicy for ScriptedPolicy {
    async fn evaluate(&self, push: FlowContext<'_>) -> Result<Hints, PolicyError> {
        let FlowContext { tree, origin, entry_count, apply_duration, .. } = push;
        let asked = Asked { tree: tree.into(), origin: origin.into(), entry_count, apply_duration };
        self.0.lock().1.push(asked);
        let mood = self.0.lock().0;
        match mood {
            Mood::Hint(hints) => Ok(hints),
            Mood::Fail => Err("the policy is out of order".into()),
            Mood::Panic => panic!("the policy panics on purpose"),
            Mood::Hang => std::future::pending().await,
        }
    }
}
