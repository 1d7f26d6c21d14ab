"use strict";

const globals = { process: "readonly" };

module.exports = [require("@eslint/js").configs.recommended, { languageOptions: { sourceType: "commonjs", globals } }];
