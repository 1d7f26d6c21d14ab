//! Which cluster and namespace a command is for, chosen as kubectl does.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{
    api::{Key, Object, names},
    cluster::Cluster,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Target {
    /// The namespace [default: that of the context]
    #[arg(long, short, global = true)]
    namespace: Option<String>,
    /// The context in the kubeconfig
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Target {
    /// The cluster and the namespace.
    pub async fn connect(&self) -> anyhow::Result<(Cluster, String)> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await.context("found no kubeconfig")?,
        };
        let namespace = name(self.namespace.as_ref().unwrap_or(&config.default_namespace))?;
        Ok((Cluster::new(config)?, namespace))
    }
}

/// A target for the commands that can also look everywhere.
#[derive(clap::Args)]
pub struct Reach {
    #[command(flatten)]
    target: Target,
    /// Every namespace
    #[arg(long, short = 'A', help_heading = "Cluster")]
    pub all_namespaces: bool,
}

impl Reach {
    /// The cluster and the namespace, which is empty for all of them.
    pub async fn connect(&self) -> anyhow::Result<(Cluster, String)> {
        let (cluster, namespace) = self.target.connect().await?;
        Ok((cluster, if self.all_namespaces { String::new() } else { namespace }))
    }
}

/// An object that the user has named.
pub async fn find<K: Object>(cluster: &Cluster, key: &Key) -> anyhow::Result<K> {
    let (kind, Key { namespace, name }) = (K::kind(&()), key);
    let found = cluster.get(key).await.with_context(|| format!("cannot read the {kind} {name}"))?;
    found.with_context(|| format!("there is no {kind} {name} in the namespace {namespace}"))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Squad,
    Server,
    Node,
}

/// `KIND` or `KIND/NAME`, with a kind as kubectl takes it or as `kubectl get -o name` prints it.
pub fn subject(text: &str) -> anyhow::Result<(Kind, Option<String>)> {
    let (word, rest) = text.split_once('/').map_or((text, None), |(word, rest)| (word, Some(rest)));
    let kind = match word.to_lowercase().trim_end_matches(&format!(".{}", names::GROUP)) {
        "squad" | "squads" | "sqd" => Kind::Squad,
        "gameserver" | "gameservers" | "gs" => Kind::Server,
        "node" | "nodes" | "no" => Kind::Node,
        _ => bail!("{word:?} is not a kind: the kinds are squad, gs and node, as in squad/NAME"),
    };
    Ok((kind, rest.map(name).transpose()?))
}

/// `NAME` or `squad/NAME`.
pub fn squad(text: &str) -> anyhow::Result<String> {
    match text.contains('/').then(|| subject(text)).transpose()? {
        None => name(text),
        Some((Kind::Squad, Some(name))) => Ok(name),
        Some(_) => bail!("give a Squad, as NAME or squad/NAME"),
    }
}

/// Names go into URLs and selectors, so nothing else may pass for one.
pub fn name(text: &str) -> anyhow::Result<String> {
    ensure!(names::is_domain(text), "{text:?} is not a name: use lower-case letters, digits, '-' and '.'");
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subjects_are_spelt_as_for_kubectl() {
        let named = |kind| (kind, Some("a.b".to_owned()));
        let cases = [
            ("nodes", (Kind::Node, None)),
            ("gs/a.b", named(Kind::Server)),
            ("Squad/a.b", named(Kind::Squad)),
            ("gameserver.carrier.ocgi.dev/a.b", named(Kind::Server)),
        ];
        for (text, expected) in cases {
            assert_eq!(subject(text).unwrap(), expected);
        }
        for text in ["", "arena", "pod/a", "squad/", "squad/a/b", "squad/a,b=c", "gs/../secrets", "gs/a?watch"] {
            assert!(subject(text).is_err(), "{text}");
        }
        assert_eq!(["squad", "sqd/squad"].map(|text| squad(text).unwrap()), ["squad", "squad"]);
        assert!(squad("gs/arena").is_err());
    }
}
