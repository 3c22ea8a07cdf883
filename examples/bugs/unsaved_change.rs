//! A draft saves itself every few seconds, and forgets to when it is deactivated.

use std::time::Duration;

use grainery::{
    Context, Grain, Persistent, Result, Schedule,
    sim::{Mishap, Sim},
};

use crate::Version;

pub const SYMPTOM: &str = "an unsaved change was lost";

#[derive(Grain)]
#[grain(name = "draft", key = String)]
struct Draft {
    ctx: Context<Self>,
    words: Persistent<Vec<u32>>,
    #[inject]
    version: Version,
}

#[grainery::methods]
impl Draft {
    pub fn append(&mut self, word: u32) {
        self.words.push(word);
    }

    pub fn words(&self) -> Vec<u32> {
        self.words.to_vec()
    }

    #[on_activate]
    async fn opened(&mut self) -> Result<()> {
        self.ctx.timer(Schedule::every(Duration::from_secs(5)), Self::save);
        Ok(())
    }

    #[on_deactivate]
    async fn closing(&mut self) -> Result<()> {
        match self.version {
            Version::Buggy => Ok(()),
            Version::Fixed => self.save().await,
        }
    }

    async fn save(&mut self) -> Result<()> {
        self.words.save().await
    }
}

pub async fn test(sim: Sim, version: Version) -> Result<()> {
    let cluster = sim.cluster().silos(3).grain::<Draft>().service(version).start().await?;
    let draft = cluster.grain::<Draft>("letter");
    let typing = async {
        let mut typed = Vec::new();
        for word in 0..10 {
            if draft.append(word).await.is_ok() {
                typed.push(word);
            }
            sim.advance(Duration::from_secs(1)).await;
        }
        typed
    };
    // A draft that saves late accepts losing words in a crash, but not to these.
    let gentle = [Mishap::Deactivate, Mishap::Move, Mishap::Duplicate, Mishap::Reorder];
    let typed = sim.chaos().only(gentle).during(typing).await?;
    assert_eq!(draft.words().await?, typed, "{SYMPTOM}");
    Ok(())
}
