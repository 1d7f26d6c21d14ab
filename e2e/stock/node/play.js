// A game written against Agones' own Node client. It makes every stable and beta call.
"use strict";

const assert = require("node:assert/strict");
const { EventEmitter, once } = require("node:events");
const AgonesSDK = require("@google-cloud/agones-sdk");

async function play() {
  // @ts-expect-error: the package's types declare a default export, but it assigns the class to module.exports.
  const sdk = new AgonesSDK();
  await sdk.connect();
  const states = [];
  const changes = new EventEmitter();
  sdk.watchGameServer((server) => changes.emit("change", states.push(server.status.state)), () => {});
  const sees = async (/** @type {string} */ state) => {
    while (!states.includes(state)) await once(changes, "change");
    states.splice(0, states.indexOf(state) + 1);
  };

  sdk.health(assert.ifError);
  await sdk.ready();
  await sees("Ready");
  await sdk.reserve(1);
  await sees("Reserved");
  await sees("Ready");
  await sdk.allocate();
  await sees("Allocated");

  await sdk.setLabel("map", "dust");
  await sdk.setAnnotation("motd", "good luck");
  await assert.rejects(sdk.setLabel("map", "not legal"));
  const { labelsMap, annotationsMap } = (await sdk.getGameServer()).objectMeta;
  assert.equal(new Map(labelsMap).get("agones.dev/sdk-map"), "dust");
  assert.equal(new Map(annotationsMap).get("agones.dev/sdk-motd"), "good luck");

  const { beta } = sdk;
  await beta.incrementCounter("rooms", 4);
  await beta.decrementCounter("rooms", 2);
  assert.equal(await beta.getCounterCount("rooms"), 3);
  await beta.setCounterCount("rooms", 10);
  await assert.rejects(beta.incrementCounter("rooms", 1));
  await beta.setCounterCapacity("rooms", 5);
  assert.deepEqual([await beta.getCounterCount("rooms"), await beta.getCounterCapacity("rooms")], [5, 5]);
  await beta.setListCapacity("players", 4);
  await beta.appendListValue("players", "ada");
  await assert.rejects(beta.appendListValue("players", "one too many"));
  await beta.deleteListValue("players", "test1");
  assert.deepEqual([await beta.getListCapacity("players"), await beta.getListLength("players")], [4, 3]);
  assert.ok(await beta.listContains("players", "ada"));
  assert.deepEqual(await beta.getListValues("players"), ["test0", "test2", "ada"]);

  await sdk.ready();
  await sees("Ready");
  await sdk.shutdown();
  await sees("Shutdown");
}

// A rejection ends the process with an error. Success must end it too, because the watch stays open.
play().then(() => process.exit(0));
