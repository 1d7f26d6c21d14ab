//! Which cluster and namespace a command is for, chosen as kubectl does.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{api::names, cluster::Cluster};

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

/// Names go into URLs and selectors, so nothing else may pass for one.
pub fn name(text: &str) -> anyhow::Result<String> {
    ensure!(names::is_domain(text), "{text:?} is not a name: use lower-case letters, digits, '-' and '.'");
    Ok(text.into())
}
