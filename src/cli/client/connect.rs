//! Finds the server, its certificate authority and the token.

use std::path::PathBuf;

use grainery::grpc::{ClientError, Connection, SecretString, tonic::Code};

use crate::cli::{
    Error, Result,
    config::Config,
    error::fail,
    input::{read_text, variable},
    output::printable,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching a server")]
pub struct Target {
    /// A site's directory or file, which gives its address, CA and token
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Its address, with the token in GRAINERY_TOKEN [env: GRAINERY_SERVER]
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<String>,
    /// Its certificate authority, if not the system's [env: GRAINERY_CA]
    #[arg(long, global = true, value_name = "FILE")]
    ca: Option<PathBuf>,
}

pub struct Server {
    url: String,
    token: SecretString,
    authority: Option<String>,
}

impl Target {
    /// An option comes before the configuration, and that before the environment. The token is the
    /// exception, because the server too puts GRAINERY_TOKEN first.
    pub fn resolve(self) -> Result<Server> {
        let config = self.config.as_deref().map(Config::load).transpose()?;
        let url = self.server.or(config.as_ref().map(Config::url));
        let Some(url) = url.or_else(|| variable("GRAINERY_SERVER")) else {
            fail!("no server is named; pass --server URL or --config FILE, or set GRAINERY_SERVER");
        };
        let token = match (variable("GRAINERY_TOKEN"), &config) {
            (None, Some(config)) => config.secrets()?.clients.secret,
            (token, _) => token.map(Into::into),
        };
        let Some(token) = token else {
            fail!("there is no token; set GRAINERY_TOKEN, or pass --config with a `secrets_file`");
        };
        let configured = config.filter(|_| self.ca.is_none()).map(|config| config.authority());
        let authority = match configured.transpose()?.flatten() {
            Some(authority) => Some(authority),
            None => {
                let path = self.ca.or_else(|| variable("GRAINERY_CA").map(Into::into));
                path.as_deref().map(read_text).transpose()?
            }
        };
        Ok(Server { url, token, authority })
    }
}

impl Server {
    pub async fn connect(&self) -> Result<Connection> {
        let authority = self.authority.as_deref().map(str::as_bytes);
        Ok(Connection::open(&self.url, self.token.clone(), authority).await?)
    }

    /// Adds what only the command line knows: which server it was, and what to change.
    pub fn advise(&self, error: Error) -> Error {
        let (Error::Client(cause), url) = (&error, &self.url) else { return error };
        let advice = match cause {
            ClientError::Unreachable(why) if why.contains("certificate") => format!(
                "{url} is not trusted: {why}; give its certificate authority with --ca, and use a \
                 host that its certificate names"
            ),
            ClientError::Unreachable(why) if why.contains("refused") => {
                format!("cannot reach {url}: {why}; is `grainery serve` running there?")
            }
            ClientError::Unreachable(why) => format!("cannot reach {url}: {why}"),
            ClientError::Failed { code: Code::Unauthenticated, message } => format!(
                "{url} refused the token: {message}; {}",
                match variable("GRAINERY_TOKEN") {
                    Some(_) => "check GRAINERY_TOKEN",
                    None => "set GRAINERY_TOKEN to the one that the server was started with",
                }
            ),
            _ => cause.to_string(),
        };
        Error::Explained(printable(&advice))
    }
}
