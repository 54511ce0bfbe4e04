import { fileURLToPath } from 'node:url';
import t from 'tap';
import ts from 'typescript';

t.test("the client's types take right calls and refuse wrong ones", async (t) => {
  const options = { strict: true, skipLibCheck: true, module: ts.ModuleKind.NodeNext, target: ts.ScriptTarget.ESNext };
  const program = ts.createProgram([fileURLToPath(new URL('usage.ts', import.meta.url))], options);
  t.strictSame(
    ts.getPreEmitDiagnostics(program).map(({ messageText }) => messageText),
    [],
  );
});
