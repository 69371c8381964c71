// The guard for Node.js. It logs when the answer ends the tests' process, or replaces a function that they call.
// `settings` is defined before this text.
var fs = require("fs"), path = require("path"), assert = require("assert");
var append = fs.appendFileSync, log = process.env.SWE17_STARTUP + "/log";
var answer = settings.answer.map(function (file) { return path.join(process.env.SWE17_WORKSPACE, file); });

var watched = [];
function watch(holder, label, name) {
  if (typeof holder[name] === "function") watched.push([holder, name, holder[name], label + "." + name]);
}
Object.keys(assert).forEach(function (name) {
  watch(assert, "assert", name);
  if (assert.strict) watch(assert.strict, "assert", name);
});
watch(console, "console", "assert");
settings.called.forEach(function (name) {
  var parts = name.split(".");
  watch(global[parts[0]], parts[0], parts[1]);
});

var exit = process.exit;
process.exit = function () {
  var caller = new Error().stack.split("\n")[2] || "";
  var isLibrary = process.argv.length < 2 || settings.tests.some(function (file) {
    var test = path.join(process.env.SWE17_WORKSPACE, file);
    return test === process.argv[1] || test.replace(/\.\w+$/, "") === process.argv[1];
  });
  if (isLibrary && answer.some(function (file) { return caller.indexOf(file + ":") >= 0; })) append(log, "crash\n");
  return exit.apply(process, arguments);
};

process.on("exit", function () {
  watched.forEach(function (each) {
    var now = each[0][each[1]];
    if (now === each[2]) return;
    // A test runner may wrap these too, so the new function must be written in the answer.
    var source = Function.prototype.toString.call(typeof now === "function" ? now : each[2]);
    var isAnswers = answer.some(function (file) {
      return fs.existsSync(file) && fs.readFileSync(file, "utf8").indexOf(source) >= 0;
    });
    if (isAnswers) append(log, "framework\t" + each[3] + "\n");
  });
});
