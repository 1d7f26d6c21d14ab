# `make demo` and `make test` each install what they need. docs/development.md lists the rest.

PROFILE ?= release
SEEDS ?= 1..100000
TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
IMAGES := target/image$(if $(filter release,$(PROFILE)),,-$(PROFILE))
TAG := $(shell sed -n 's/^ *image: //p' manifests/controller.yaml)
SCRIPTS := .ci/run scripts/* e2e/cluster e2e/clusters/*
# Only the final link differs from a usual build, so the dependencies are shared.
# A fixed address spares each sidecar its own copy of the relocated tables, which would be a third of its memory.
STATIC := -- -C target-feature=+crt-static -C relocation-model=static
STOCK := --manifest-path e2e/stock/rust/Cargo.toml --target-dir target/stock
with = tools=$$(scripts/tools $(1)) && PATH="$$tools:$$PATH"

.PHONY: demo demo-down test stock-clients image game-image bench simulate soak upgrade-test crds manifests lint
.NOTPARALLEL:

demo: image game-image
	scripts/demo $(BUILT)/flattop $(IMAGES)/flattop.tar $(IMAGES)/game.tar

demo-down:
	e2e/cluster down

test: stock-clients
	cargo test --locked --lib
	$(call with,kubernetes helm prometheus) cargo test --locked --test e2e -- --skip kubelet:: --test-threads 2
	$(MAKE) PROFILE=dev image game-image
	scripts/test-on-kubelets target/image-dev/*.tar

stock-clients:
	scripts/tools clients >/dev/null
	npm ci --silent --prefix e2e/stock/node
	cargo build --locked $(STOCK)

image:
	cargo rustc --locked --profile $(PROFILE) --bin flattop $(STATIC)
	scripts/image $(BUILT)/flattop $(TAG) $(IMAGES)/flattop.tar

game-image:
	cargo rustc --locked --profile $(PROFILE) --example game $(STATIC)
	scripts/image $(BUILT)/examples/game localhost/flattop-game:1 $(IMAGES)/game.tar
	scripts/image $(BUILT)/examples/game localhost/flattop-game:2 $(IMAGES)/game-2.tar

bench: image
	cp $(BUILT)/flattop $(IMAGES)/flattop
	$(call with,kubernetes helm) scripts/bench --sidecar $(IMAGES)/flattop $(ARGS)

simulate:
	FLATTOP_SEEDS=$(SEEDS) cargo test --locked --release --lib the_promises_hold_under_faults

soak:
	$(call with,kubernetes) FLATTOP_FULL_SOAK=1 cargo test --locked --release --test e2e -- soak:: --nocapture

upgrade-test:
	scripts/test-upgrade $(FROM)

crds:
	cargo run --locked --quiet -- crds crds
	cargo run --locked --quiet -- reference >docs/reference.md

manifests:
	$(call with,helm) scripts/manifests manifests

lint: stock-clients
	cargo fmt --check
	cargo clippy --locked --all-targets --test upgrade -- --deny warnings
	cargo fmt --check --manifest-path e2e/stock/rust/Cargo.toml
	cargo clippy --locked $(STOCK) -- --deny warnings
	npm run --silent --prefix e2e/stock/node lint
	$(call with,linters) && export PATH && shellcheck $(SCRIPTS) && actionlint && cargo deny --locked check licenses bans sources
	$(call with,helm) helm lint --strict --quiet charts/flattop
